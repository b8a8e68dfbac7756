"""Python's side of the Triton kernels. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
from torch import Tensor

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.worker.kernels.cuda.attention import attend
from tokenspool.worker.kernels.cuda.graphs import Graphs
from tokenspool.worker.kernels.cuda.logits import sample, score
from tokenspool.worker.kernels.cuda.product import product
from tokenspool.worker.kernels.cuda.rows import add_rms_norm, gate, rotate_and_store
from tokenspool.worker.kernels.interface import Attention, Batch, Cache, Weight
from tokenspool.worker.kernels.paging import PAGE_TOKENS


class TritonKernels:
    name = "triton"

    add_rms_norm = staticmethod(add_rms_norm)
    rotate_and_store = staticmethod(rotate_and_store)
    sample = staticmethod(sample)
    score = staticmethod(score)

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool) -> None:
        self.device = device
        self.dtype = self.activations = dtype
        self._exact = exact
        self._processors = _processors(device, dtype)
        self._graphs = Graphs(device) if device.type == "cuda" else None
        torch.set_float32_matmul_precision("highest")  # Some containers turn TF32 on.

    def pack(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        rows = matrix.to(self.device, self.dtype).contiguous()
        return Weight(rows, None if bias is None else bias.to(rows), len(rows))

    def pack_gated(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        return replace(self.pack(matrix, bias), outputs=len(matrix) // 2)

    def new_cache(self, attention: Attention, pages: int) -> Cache:
        shape = (2, pages, attention.kv_heads, PAGE_TOKENS, attention.head_size)
        return Cache(*torch.empty(shape, dtype=self.dtype, device=self.device))

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None:
        torch.index_select(weight.matrix, 0, tokens, out=out)

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        if self._exact or out.dtype != x.dtype:
            product(x, weight, out, self._processors)
        elif weight.bias is None:
            torch.mm(x, weight.matrix.T, out=out)
        else:
            torch.addmm(weight.bias, x, weight.matrix.T, out=out)

    def gated_linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        both = x.new_empty(x.shape[0], 2 * weight.outputs)
        self.linear(x, weight, both)
        gate(both, out)

    def attend(
        self, qkv: Tensor, attention: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        attend(qkv, attention, cache, batch, out, self._exact, self._processors)

    def buckets(self, max_sequences: int) -> list[int]:
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, max_sequences, 32)]
        return [size for size in sizes if size < max_sequences] + [max_sequences]

    def capture(self, step: Callable[[], object]) -> Callable[[], None]:
        if self._graphs is not None:
            return self._graphs.capture(step)

        def repeat() -> None:
            step()

        repeat()  # As any capture does, this shows the caller where the step leaves its result.
        return repeat


def _processors(device: torch.device, dtype: torch.dtype) -> int:
    """How many multiprocessors there are to fill, if the kernels can run here at all."""
    interpreted = triton.knobs.runtime.interpret
    if device.type != "cuda":
        if not interpreted:
            raise SetupError("the triton back end needs a GPU, or TRITON_INTERPRET=1 on a CPU")
        if dtype == torch.bfloat16:
            raise SetupError("Triton's interpreter has no bfloat16; use --dtype float32")
        return 2  # So few that small tests meet both an idle and a full device.
    if interpreted:
        raise SetupError("TRITON_INTERPRET=1 is for --device cpu; unset it to use the GPU")
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        capability = f"{gpu.name} has {gpu.major}.{gpu.minor}"
        raise SetupError(f"the triton back end needs compute capability 8.0, and {capability}")
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It builds a C extension here, and that can fail in any way.
        needs = "it needs a C compiler and Python's headers"
        raise SetupError(f"Triton cannot start ({needs}): {first_line(error)}") from error
    return int(gpu.multi_processor_count)
