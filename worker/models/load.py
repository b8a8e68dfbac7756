"""From a checkpoint to a model on a back end."""

from collections.abc import Mapping

import torch

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.check.trials import pass_trials
from tokenspool.worker.kernels.choose import KernelOptions, choose_device, choose_kernels
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.quantised import Format
from tokenspool.worker.kernels.slots import BASE_SLOT
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.families import build_decoder, family_of
from tokenspool.worker.models.files.checkpoint import Checkpoint
from tokenspool.worker.models.files.lora import Replaced
from tokenspool.worker.models.interface import Model
from tokenspool.worker.models.ranks import ALONE, Ranks
from tokenspool.worker.models.schemes import scheme_of
from tokenspool.worker.models.tensors import Tensors
from tokenspool.worker.models.trials import trials_of
from tokenspool.worker.resources import usable_cores

# The activations of these families overflow float16, and give NaN or nonsense.
OVERFLOWING = ("gemma2", "gemma3", "gemma4", "gemma4_unified", "glm4", "plamo2")
FORMATS: dict[str | None, Format] = {"int8": Format.INT8, "int4": Format.LEVELS4}


def load_model(
    checkpoint: Checkpoint,
    options: KernelOptions = KernelOptions(),  # noqa: B008
    context: int | None = None,
    ranks: Ranks = ALONE,
    adapter_slots: int = 0,
) -> Model:
    """Load and check a model. With several `ranks`, rank i loads its share on the i-th device.

    It has room for `adapter_slots` adapters, to be loaded later.
    """
    if adapter_slots and checkpoint.lora:
        raise SetupError("--model is an adapter; to serve several, give their base as --model")
    native = family_of(checkpoint.config) is not None
    needs = {"--exact": options.exact, "--tensor-parallel": ranks.size > 1}
    needs["serving adapters"] = adapter_slots > 0
    needs["--quantize"] = options.quantize is not None
    needs["a quantised checkpoint"] = quantised = scheme_of(checkpoint.config) is not None
    if quantised and options.quantize:
        raise SetupError("--quantize takes a 16-bit checkpoint, and this one is quantised already")
    if not native and (need := next(filter(needs.get, needs), None)):
        raise SetupError(f"{need} needs a model of a native family; see docs/models.md")
    kernels = kernels_for(checkpoint, native, options, ranks)
    if not native:
        from tokenspool.worker.models import transformers_backend  # Slow to import.

        model = transformers_backend.TransformersModel(checkpoint, kernels, context)
        return checked(model, options.exact)
    tensors: Mapping[str, torch.Tensor] = Tensors(checkpoint.shards, kernels.device)
    adapters = Adapters(checkpoint, kernels, 1 + adapter_slots) if adapter_slots else None
    if lora := checkpoint.lora:
        tensors = Replaced(tensors, lora, checkpoint.tied)
        adapters = Adapters(checkpoint, kernels, 1, lora.most_rank)
    # torch's idle threads would spin on the cores that ours need: from now on if ours quantise, and
    # otherwise once torch has packed the weights.
    if options.quantize:
        torch.set_num_threads(1)
    format = FORMATS.get(options.quantize)
    decoder = build_decoder(checkpoint.config, tensors, kernels, context, ranks, format, adapters)
    if lora and adapters:
        adapters.table.put(BASE_SLOT, adapters.pack(lora))
    if kernels.name == "c":
        torch.set_num_threads(1)
    return checked(decoder, options.exact)


@torch.inference_mode()
def checked(model: Model, exact: bool) -> Model:
    """Tune the model's kernels, and compare them with the reference. Raises SetupError."""
    if model.kernels.name != "reference":
        pass_trials(model.kernels, trials_of(model, exact), exact)
    return model


def kernels_for(
    checkpoint: Checkpoint, native: bool, options: KernelOptions, ranks: Ranks
) -> Kernels:
    device = choose_device(options.device, ranks.index, ranks.size)
    if ranks.size > 1:
        threads = (options.threads or usable_cores()) // ranks.size
        options = options._replace(threads=max(threads, 1))
    gpu, family = device.type == "cuda", checkpoint.config.get_text_config().model_type
    overflows = family.removesuffix("_text") in OVERFLOWING
    # A transformers class does its own matmuls, which on a CPU are quickest in float32.
    natural = checkpoint.dtype if native or gpu else torch.float32
    if overflows and natural == torch.float16:
        natural = torch.bfloat16 if gpu else torch.float32
    kernels = choose_kernels(options, device, natural)
    if overflows and (kernels.activations if native else kernels.dtype) == torch.float16:
        raise SetupError(f"{family} overflows in float16; use --dtype bfloat16 or float32")
    return kernels
