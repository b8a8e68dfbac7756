"""From a checkpoint to a model on a back end."""

import torch

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.check import SelfCheck
from tokenspool.worker.kernels.choose import choose_device, choose_kernels
from tokenspool.worker.models.checkpoint import Checkpoint
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.interface import Model
from tokenspool.worker.models.llama import build_decoder, is_llama_family
from tokenspool.worker.models.tensors import Tensors, refuse_unused


def load_model(
    checkpoint: Checkpoint,
    device: str = "auto",
    dtype: str = "auto",
    backend: str = "auto",
    threads: int | None = None,
    exact: bool = False,
    context: int | None = None,
) -> Model:
    where, fused = choose_device(device), is_llama_family(checkpoint.config)
    # A transformers class does its own matrix products, which on a CPU are quickest in float32.
    natural = checkpoint.dtype if fused or where.type == "cuda" else torch.float32
    kernels = choose_kernels(backend, where, dtype, natural, threads, exact)
    if not fused:
        if exact:
            raise SetupError("--exact needs a Llama, SmolLM, Mistral, Qwen2 or Qwen3 model")
        from tokenspool.worker.models.adapter import Adapter  # Slow to import.

        adapter = Adapter(checkpoint, kernels, context)
        kernels.tune([], adapter.attentions)
        return checked(adapter, exact)
    tensors = Tensors(checkpoint.shards, where)
    decoder = build_decoder(checkpoint.config, tensors, kernels, context)
    refuse_unused(tensors.unused)
    if kernels.name == "c":
        torch.set_num_threads(1)  # Its idle threads would spin on the cores that ours need.
    kernels.tune(decoder.products, decoder.attentions)
    return checked(decoder, exact)


@torch.inference_mode()
def checked(model: Model, exact: bool) -> Model:
    """Raises SetupError unless the model's kernels agree with the reference on its shapes."""
    if model.kernels.name == "reference":
        return model
    check, rotation = SelfCheck(model.kernels, exact), None
    if isinstance(model, Decoder):
        rotation = model.layers[0].rotation
        check.norm(len(model.final_gain))
        for product in model.products:
            check.linear(product)
    for attention in dict.fromkeys(model.attentions):
        check.attention(attention, rotation)
    check.logits(model.vocabulary)
    check.slots(model.vocabulary)
    return model
