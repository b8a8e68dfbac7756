"""Settle the device, the dtype and the back end. Only `auto` ever falls back."""

import logging

import torch

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.reference.backend import ReferenceKernels
from tokenspool.worker.resources import usable_cores

log = logging.getLogger(__name__)


def choose_device(name: str, rank: int = 0, ranks: int = 1) -> torch.device:
    """Ranks take consecutive GPUs, from the named one on."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index + ranks > torch.cuda.device_count():
        flags = f"--device {name}" + f" --tensor-parallel {ranks}" * (ranks > 1)
        raise SetupError(f"{flags}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    torch.cuda.set_device(index + rank)
    return torch.device("cuda", index + rank)


def choose_kernels(
    backend: str,
    device: torch.device,
    dtype: str,
    natural: torch.dtype,
    threads: int | None = None,
    exact: bool = False,
) -> Kernels:
    """`natural` is the dtype that the model would like to run in, for when `dtype` is "auto"."""
    asked: torch.dtype | None = None if dtype == "auto" else getattr(torch, dtype)
    name = backend if backend != "auto" else "triton" if device.type == "cuda" else "c"
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))
    try:
        if name == "triton":
            return _triton_kernels(device, asked or natural, exact)
        if name == "c":
            # float32 holds float16 exactly, and few CPUs compute in float16.
            asked_or_fit = asked or (natural if natural == torch.bfloat16 else torch.float32)
            return _c_kernels(device, asked_or_fit, threads or usable_cores())
    except SetupError as error:
        if backend != "auto" or exact:
            raise
        if name == "c" and asked != torch.float16:
            way_out = "or give --backend reference, which is slow and lacks the same bits"
            raise SetupError(f"{error}, {way_out}") from None
        log.warning("Running the slow reference back end: %s", error)
    if exact:
        raise SetupError("--exact needs the c or the triton back end")
    # It computes in float32, so a narrower dtype only saves memory, and costs time.
    return ReferenceKernels(device, asked or (natural if device.type == "cuda" else torch.float32))


def _c_kernels(device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    from tokenspool.worker.kernels.cpu.backend import CKernels

    if device.type != "cpu":
        raise SetupError("the c back end needs --device cpu")
    if dtype == torch.float16:
        raise SetupError("the c back end runs float32 and bfloat16, not float16")
    return CKernels(dtype, threads)


def _triton_kernels(device: torch.device, dtype: torch.dtype, exact: bool) -> Kernels:
    try:
        from tokenspool.worker.kernels.cuda.backend import TritonKernels
    except ImportError as error:
        raise SetupError(f"the triton back end cannot be imported: {error}") from None
    return TritonKernels(device, dtype, exact)
