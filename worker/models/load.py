"""From a checkpoint to a model on a back end."""

from collections.abc import Mapping

import torch

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.check import SelfCheck
from tokenspool.worker.kernels.choose import choose_device, choose_kernels
from tokenspool.worker.kernels.quantised import kind_of
from tokenspool.worker.models.blocks import Experts, SelfAttention
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.families import build_decoder, family_of
from tokenspool.worker.models.files.checkpoint import Checkpoint
from tokenspool.worker.models.files.lora import Merged
from tokenspool.worker.models.interface import Model
from tokenspool.worker.models.ranks import ALONE, Ranks
from tokenspool.worker.models.schemes import scheme_of
from tokenspool.worker.models.tensors import Tensors
from tokenspool.worker.resources import usable_cores


def load_model(
    checkpoint: Checkpoint,
    device: str = "auto",
    dtype: str = "auto",
    backend: str = "auto",
    threads: int | None = None,
    exact: bool = False,
    context: int | None = None,
    ranks: Ranks = ALONE,
) -> Model:
    """Load and check a model. With several `ranks`, rank i loads its share on `device` + i."""
    where = choose_device(device, ranks.index, ranks.size)
    native = family_of(checkpoint.config) is not None
    needs = {"--exact": exact, "--tensor-parallel": ranks.size > 1}
    needs["a quantised checkpoint"] = scheme_of(checkpoint.config) is not None
    if not native and (need := next(filter(needs.get, needs), None)):
        raise SetupError(f"{need} needs a model of a native family; see docs/models.md")
    if ranks.size > 1:
        threads = max((threads or usable_cores()) // ranks.size, 1)
    # A transformers class does its own matmuls, which on a CPU are quickest in float32.
    natural = checkpoint.dtype if native or where.type == "cuda" else torch.float32
    kernels = choose_kernels(backend, where, dtype, natural, threads, exact)
    if not native:
        from tokenspool.worker.models import transformers_backend  # Slow to import.

        model = transformers_backend.TransformersModel(checkpoint, kernels, context)
        kernels.tune([], model.attentions)
        return checked(model, exact)
    tensors: Mapping[str, torch.Tensor] = Tensors(checkpoint.shards, where)
    if checkpoint.lora:
        tensors = Merged(tensors, checkpoint.lora, checkpoint.tied)
    decoder = build_decoder(checkpoint.config, tensors, kernels, context, ranks)
    if kernels.name == "c":
        torch.set_num_threads(1)  # Its idle threads would spin on the cores that ours need.
    kernels.tune(decoder.matmuls, decoder.attentions)
    return checked(decoder, exact)


@torch.inference_mode()
def checked(model: Model, exact: bool) -> Model:
    """Raises SetupError unless the model's kernels agree with the reference on its shapes."""
    if model.kernels.name == "reference":
        return model
    check = SelfCheck(model.kernels, exact)
    if isinstance(model, Decoder):
        _check_blocks(model, check)
    else:
        for attention in dict.fromkeys(model.attentions):
            check.attention(attention)
    check.logits(model.vocabulary)
    check.slots(model.vocabulary)
    return model


def _check_blocks(model: Decoder, check: SelfCheck) -> None:
    """Layers of one shape are checked once."""
    blocks = [block for layer in model.layers for block in (layer.mixer, layer.feed_forward)]
    check.norm(model.hidden)
    for matmul in model.matmuls:
        check.linear(matmul)
    for each in {b.attention: b for b in blocks if isinstance(b, SelfAttention)}.values():
        check.attention(each.attention, each.rotation)
    mixtures = [each for each in blocks if isinstance(each, Experts)]
    for experts in {(m.routing, kind_of(m.down.matrix)): m for m in mixtures}.values():
        check.experts(experts.routing, experts.gate_up, experts.down)
    for recurrence in dict.fromkeys(model.recurrences):
        check.recurrence(recurrence)
    for width in {b.width for b in blocks if isinstance(b, SelfAttention) and b.gate}:
        check.sigmoid_gate(width)
