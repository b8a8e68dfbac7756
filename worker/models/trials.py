"""The checks that between them run every kernel of a model, as each is compiled for that model."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial

import torch

from tokenspool.worker.kernels.check.encoding import EncodingCheck
from tokenspool.worker.kernels.check.layers import LayerCheck
from tokenspool.worker.kernels.check.lora import LoraCheck
from tokenspool.worker.kernels.check.matmuls import MatmulCheck
from tokenspool.worker.kernels.check.sampling import SamplingCheck
from tokenspool.worker.kernels.check.trials import Trial
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import Activation, Matmul, Routing
from tokenspool.worker.models.blocks import Dense, Experts, FeedForward, SelfAttention
from tokenspool.worker.models.decoder import Decoder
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
        yield from _of_adapters(kernels, exact, matmul)


def _of_adapters(
    kernels: Kernels,
    exact: bool,
    matmul: Matmul,
    routing: Routing | None = None,
    embeds: bool = False,
) -> Kinds:
    if lora := matmul.weight.lora:
        check = partial(LoraCheck(kernels, exact).updates, matmul, routing, embeds)
        yield (matmul.inputs, lora.edges, matmul.logits, routing, embeds), Trial(("lora",), check)


def of_decoder(model: Decoder, exact: bool) -> Kinds:
    layers = LayerCheck(model.kernels, exact)
    yield model.final_norm.dtype, Trial(("norm",), partial(layers.norm, model.final_norm))
    yield from of_matmuls(model.kernels, model.matmuls, exact)
    yield from _of_adapters(
        model.kernels, exact, Matmul(model.vocabulary, model.embedding), embeds=True
    )
    yield from _of_mixers(model, layers)
    for block in (each for layer in model.layers for each in layer.feed_forwards):
        yield from _of_feed_forward(block, model, exact)

    activations = [(Activation.TANH, model.vocabulary, torch.float32)] * bool(model.logit_cap)
    if embedding := model.layers[0].embedding:
        activations.append((Activation.GELU_TANH, embedding.width, model.kernels.activations))
        yield embedding.width, Trial(("norm",), partial(layers.norm, embedding.projection_norm))
    for each in activations:
        yield each, Trial(("gate",), partial(EncodingCheck(model.kernels, exact).activation, *each))


def _of_model(model: Model, exact: bool) -> Kinds:
    layers, sampling = LayerCheck(model.kernels, exact), SamplingCheck(model.kernels, exact)
    if isinstance(model, Decoder):
        yield from of_decoder(model, exact)
    else:
        for each in model.attentions:
            yield each, Trial(("attention", "rope"), partial(layers.attention, each))
    yield (), Trial(("sampling", "logprobs"), partial(sampling.logits, model.vocabulary))
    yield (), Trial(("lookup", "penalties"), partial(sampling.slots, model.vocabulary))


def _of_mixers(model: Decoder, layers: LayerCheck) -> Kinds:
    mixers = [layer.mixer for layer in model.layers]
    for at, mixer in enumerate(each for each in mixers if isinstance(each, SelfAttention)):
        attention, rotation = mixer.attention, mixer.rotation
        check = partial(
            layers.attention, attention, rotation, host=model.layout.host_of(at, attention)
        )
        kind = attention, attention.sinks is None, rotation and rotation.kind
        yield kind, Trial(("attention", "rope"), check)
        if mixer.gate:
            yield _of_sigmoid_gate(layers, mixer.width, mixer.width)
    for each in model.recurrences:
        yield each, Trial(("recurrence",), partial(layers.recurrence, each))


def _of_feed_forward(block: FeedForward, model: Decoder, exact: bool) -> Kinds:
    if isinstance(block, Experts):
        matmuls = MatmulCheck(model.kernels, exact)
        shape = block.routing, block.down.outputs, block.shared is not None
        yield shape, Trial(("routing",), partial(matmuls.routing, *shape))
        for each in (
            Matmul(model.hidden, block.gate_up),
            Matmul(block.gate_up.all_outputs, block.down),
        ):
            trial = Trial(("experts", "gate"), partial(matmuls.grouped_linear, each, block.routing))
            yield each.weight.kind, trial
            yield from _of_adapters(model.kernels, exact, each, block.routing)
    dense = block if isinstance(block, Dense) else block.shared
    if dense and dense.gate:
        yield _of_sigmoid_gate(LayerCheck(model.kernels, exact), dense.down.outputs, 1)


def _of_sigmoid_gate(layers: LayerCheck, *sizes: int) -> tuple[Hashable, Trial]:
    return sizes, Trial(("gate",), partial(layers.sigmoid_gate, *sizes))
