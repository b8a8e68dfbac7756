"""Every build of the C kernels that this machine can run, or with ARM set, those for Arm."""

import os
import platform
from pathlib import Path

import pytest
import torch

from tests.kernels.arm import ArmKernels
from tokenspool.worker.kernels.cpu import build
from tokenspool.worker.kernels.cpu.backend import CKernels

X86 = platform.machine() == "x86_64"
FLAGS = Path("/proc/cpuinfo").read_text().split() if X86 else []
BUILDS = {
    "native-float32": (torch.float32, build.NATIVE),
    "native-bf16": (torch.bfloat16, build.NATIVE),
    "portable-bf16": (torch.bfloat16, []),
}
if "avx512f" in FLAGS:
    BUILDS["avx2-bf16"] = (torch.bfloat16, ["-march=haswell"])
    BUILDS["avx512-bf16"] = (torch.bfloat16, ["-march=skylake-avx512"])
if "amx_bf16" in FLAGS:
    BUILDS["avx512-dot"] = (torch.bfloat16, ["-march=cooperlake"])
if "avx512_bf16" not in FLAGS:
    AMX = ["-include", str(Path(__file__).with_name("emulated_amx.h"))]
    BUILDS["emulated-avx512-dot"] = (torch.bfloat16, ["-O1", "-DLANES=16", "-DDOT=1", *AMX])
if "ARM" in os.environ:
    BUILDS = {
        "arm-float32": (torch.float32, ["-march=armv8-a"]),
        "arm-sdot-bf16": (torch.bfloat16, ["-mcpu=neoverse-n1"]),
    }


@pytest.fixture(scope="session", params=BUILDS)
def kernels(request):
    dtype, target = BUILDS[request.param]
    return (ArmKernels if "ARM" in os.environ else CKernels)(dtype, threads=2, target=target)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
