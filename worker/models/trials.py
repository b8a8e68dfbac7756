"""The checks that between them run every kernel of a model, as each is compiled for that model."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial

from tokenspool.worker.kernels.check.layers import LayerCheck
from tokenspool.worker.kernels.check.matmuls import MatmulCheck
from tokenspool.worker.kernels.check.sampling import SamplingCheck
from tokenspool.worker.kernels.check.trials import Trial
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import Matmul
from tokenspool.worker.models.blocks import Dense, Experts, SelfAttention
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.interface import Model

# Each trial comes with what tells it from others of the same operations.
Kinds = Iterator[tuple[Hashable, Trial]]


def trials_of(model: Model, exact: bool) -> list[Trial]:
    return distinct(_of_model(model, exact))


def distinct(kinds: Kinds) -> list[Trial]:
    """Layers that run the same code are checked once."""
    return [*{(trial.operations, kind): trial for kind, trial in kinds}.values()]


def of_matmuls(kernels: Kernels, matmuls: Iterable[Matmul], exact: bool) -> Kinds:
    for matmul in matmuls:
        trial = Trial(("matmul", "gate"), partial(MatmulCheck(kernels, exact).linear, matmul))
        yield (matmul.inputs, matmul.weight.kind, matmul.logits), trial


def of_decoder(model: Decoder, exact: bool) -> Kinds:
    layers, matmuls = LayerCheck(model.kernels, exact), MatmulCheck(model.kernels, exact)
    yield model.final_norm.dtype, Trial(("norm",), partial(layers.norm, model.final_norm))
    yield from of_matmuls(model.kernels, model.matmuls, exact)
    for layer in model.layers:
        yield from _of_layer(layer, model.hidden, layers, matmuls)


def _of_model(model: Model, exact: bool) -> Kinds:
    layers, sampling = LayerCheck(model.kernels, exact), SamplingCheck(model.kernels, exact)
    if isinstance(model, Decoder):
        yield from of_decoder(model, exact)
    else:
        for each in model.attentions:
            yield each, Trial(("attention", "rope"), partial(layers.attention, each))
    yield (), Trial(("sampling", "logprobs"), partial(sampling.logits, model.vocabulary))
    yield (), Trial(("lookup", "penalties"), partial(sampling.slots, model.vocabulary))


def _of_layer(layer: Layer, hidden: int, layers: LayerCheck, matmuls: MatmulCheck) -> Kinds:
    mixer, block, gates = layer.mixer, layer.feed_forward, []
    if isinstance(mixer, SelfAttention):
        attention, rotation = mixer.attention, mixer.rotation
        trial = Trial(("attention", "rope"), partial(layers.attention, attention, rotation))
        yield (attention, attention.sinks is None, rotation and rotation.kind), trial
        gates += [(mixer.width, mixer.width)] * bool(mixer.gate)
    else:
        yield mixer.recurrence, Trial(("recurrence",), partial(layers.recurrence, mixer.recurrence))

    if isinstance(block, Experts):
        shape = block.routing, block.down.outputs, block.shared is not None
        yield shape, Trial(("routing",), partial(matmuls.routing, *shape))
        for each in Matmul(hidden, block.gate_up), Matmul(block.gate_up.all_outputs, block.down):
            trial = Trial(("experts", "gate"), partial(matmuls.grouped_linear, each, block.routing))
            yield each.weight.kind, trial
    dense = block if isinstance(block, Dense) else block.shared
    if dense and dense.gate:
        gates.append((dense.down.outputs, 1))
    for sizes in gates:
        yield sizes, Trial(("gate",), partial(layers.sigmoid_gate, *sizes))
