from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
from triton.runtime import interpreter

from tests.cuda.device.launches import Launches
from tokenspool.worker.kernels.cuda import rows
from tokenspool.worker.kernels.cuda.backend import TritonKernels

INTERPRETED = triton.knobs.runtime.interpret
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not INTERPRETED)


@pytest.fixture
def device():
    return torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def half():
    """The 16-bit type that can run here. These take other tiles than float32 does."""
    return DTYPES[-1]


@pytest.fixture
def kernels_for(device):
    torch.manual_seed(0)

    def build(dtype=torch.float32, exact=False, processors=None, **choices):
        """Tiles and splits follow the number of `processors`, so a test can reach each."""
        kernels = TritonKernels(device, dtype, exact, choices, tuned=False)
        kernels.tiling = kernels.tiling._replace(processors=processors or kernels.tiling.processors)
        return kernels

    with torch.inference_mode(), np.errstate(all="ignore"):
        yield build


@pytest.fixture
def launches(monkeypatch):
    """Sees every launch. Meanwhile, `torch.empty` gives NaN and not what an earlier test left."""
    torch.use_deterministic_algorithms(INTERPRETED)
    with torch.inference_mode(), np.errstate(all="ignore"):
        yield Launches(monkeypatch)
    torch.use_deterministic_algorithms(False)


def _floats(handle):
    if handle.dtype == triton.language.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


@pytest.fixture(scope="session", autouse=True)
def _adjusted_interpreter():
    if not INTERPRETED:
        return

    # A GPU sums every cell of a dot product in one order. The interpreter's BLAS does not.
    def create_dot(self, a, b, start, *_):
        sums = start.data.copy()
        for left, right in zip(_floats(a).T, _floats(b), strict=True):
            sums += left[:, None] * right
        return interpreter.TensorHandle(sums, start.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_dot

    # It keeps bfloat16 as integers. With these, a matmul's kernels can run in it.
    def bfloat16(floats):
        bits = torch.tensor(floats, dtype=torch.float32).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), triton.language.bfloat16)

    def create_fmul(self, a, b):
        narrow = a.dtype == triton.language.bfloat16
        return bfloat16(_floats(a) * _floats(b)) if narrow else self.binary_op(a, b, np.multiply)

    interpreter.InterpreterBuilder.get_bf16 = lambda self, value: bfloat16([value])
    interpreter.InterpreterBuilder.create_fmul = create_fmul

    # Half of its time goes on overflow tests that it ignores, and on patching Triton's language
    # anew for every call inside a kernel.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    for function in rows._gate, triton.language.standard.max:
        interpreter._patch_lang(function.fn)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
