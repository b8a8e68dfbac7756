"""Settle the device, the dtype and the back end."""

import logging
from typing import NamedTuple

import torch

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.schemas.operations import OPERATIONS, Choices, read_choices
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.library.backend import LibraryKernels
from tokenspool.worker.kernels.library.fallbacks import FALLBACKS
from tokenspool.worker.kernels.reference.backend import ReferenceKernels
from tokenspool.worker.resources import usable_cores

log = logging.getLogger(__name__)


class KernelOptions(NamedTuple):
    """The settings of these names, in a form that needs no pydantic."""

    device: str = "auto"
    dtype: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    exact: bool = False
    kernels: str | None = None
    eager: bool = False
    quantize: str | None = None


def choose_device(name: str, rank: int = 0, ranks: int = 1) -> torch.device:
    """Ranks take consecutive GPUs, from the named one on."""
    # torch counts the GPUs without starting CUDA, so this includes those that it cannot use.
    if name == "cpu" or (name == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index + ranks > torch.cuda.device_count():
        flags = f"--device {name}" + f" --tensor-parallel {ranks}" * (ranks > 1)
        raise SetupError(f"{flags}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise SetupError(
            f"PyTorch {torch.__version__} cannot use this machine's GPU: {first_line(error)}; "
            "update the NVIDIA driver, install a PyTorch built for it, or give --device cpu"
        ) from None
    torch.cuda.set_device(index + rank)
    return torch.device("cuda", index + rank)


def choose_kernels(options: KernelOptions, device: torch.device, natural: torch.dtype) -> Kernels:
    """`natural` is the dtype that the model would like to run in, for when `dtype` is "auto"."""
    asked: torch.dtype | None = None if options.dtype == "auto" else getattr(torch, options.dtype)
    gpu, choices = device.type == "cuda", read_choices(options.kernels)
    name = _backend_name(options, choices, gpu)
    if options.quantize and name != "c":
        way_out = "on a GPU, load a checkpoint that is in FP8, INT8 or 4 bits already"
        raise SetupError(f"--quantize needs a CPU's c back end, and not the {name} one; {way_out}")
    torch.set_num_threads(options.threads or min(torch.get_num_threads(), usable_cores()))
    torch.set_float32_matmul_precision("highest")  # Some containers turn TF32 on.
    if name == "triton":
        return _triton_kernels(device, asked or natural, options, choices)
    if name == "c":
        # float32 holds float16 exactly, and few CPUs compute in float16.
        fit = natural if natural == torch.bfloat16 else torch.float32
        return _c_kernels(device, asked or fit, options)
    # On a CPU, a narrower dtype only saves these two memory, and costs time.
    kind = LibraryKernels if name == "library" else ReferenceKernels
    return kind(device, asked or (natural if gpu else torch.float32))


def _backend_name(options: KernelOptions, choices: Choices, gpu: bool) -> str:
    name = options.backend if options.backend != "auto" else "triton" if gpu else "c"
    library = [each for each, source in choices.items() if source == "library"]
    if options.exact and (losing := [each for each in library if not FALLBACKS[each].same_bits]):
        raise SetupError(f"--exact rules out --kernels {losing[0]}=library, which has other bits")
    if name == "reference" and choices:
        raise SetupError("--kernels does not apply to --backend reference")
    if len(library) == len(OPERATIONS):
        return "library"
    if name == "c" and library:
        only = "--kernels takes only all=own or all=library"
        raise SetupError(f"the c back end has its own layout of weights and pages, so {only}")
    if options.backend == "auto" and name == "c" and options.dtype == "float16" and not choices:
        log.warning("Running the slow reference back end, since the c one has no float16.")
        name = "reference"
    if name == "reference" and options.exact:
        raise SetupError("--exact needs the c or the triton back end")
    return name


def _c_kernels(device: torch.device, dtype: torch.dtype, options: KernelOptions) -> Kernels:
    from tokenspool.worker.kernels.cpu.backend import CKernels

    if device.type != "cpu":
        raise SetupError("the c back end needs --device cpu")
    if dtype == torch.float16:
        raise SetupError("the c back end runs float32 and bfloat16, not float16")
    try:
        return CKernels(dtype, options.threads or usable_cores())
    except SetupError as error:
        way_out = "or give --backend reference, which is slow and lacks the same bits"
        raise SetupError(f"{error}, {way_out}") from None


def _triton_kernels(
    device: torch.device, dtype: torch.dtype, options: KernelOptions, choices: Choices
) -> Kernels:
    try:
        from tokenspool.worker.kernels.cuda.backend import TritonKernels
    except ImportError as error:
        way_out = "install the Triton that goes with this PyTorch, or give --kernels all=library"
        raise SetupError(f"the triton back end cannot be imported: {error}; {way_out}") from None
    return TritonKernels(device, dtype, options.exact, choices, tuned=not options.eager)
