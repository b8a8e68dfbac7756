"""Python's side of the Triton kernels. Nothing here waits for the device."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
import triton
from torch import Tensor

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.worker.kernels.cuda.attention import STAGES, attend, plan
from tokenspool.worker.kernels.cuda.experts import grouped_matmul, mix_experts, route
from tokenspool.worker.kernels.cuda.graphs import Graphs
from tokenspool.worker.kernels.cuda.logits import sample, score
from tokenspool.worker.kernels.cuda.logits_processors import process_logits, record_samples
from tokenspool.worker.kernels.cuda.matmul import Tile, matmul, untuned_tile
from tokenspool.worker.kernels.cuda.recurrence import recur
from tokenspool.worker.kernels.cuda.rows import (
    add_rms_norm,
    apply_gate,
    look_up,
    rotate_and_store,
    sigmoid_gate,
)
from tokenspool.worker.kernels.cuda.tuning import Tuner, best_stages, best_tile
from tokenspool.worker.kernels.cuda.work_list import most_words
from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Attention, Cache, Gate, Matmul, Routes, Weight
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.quantised import Matrix, kind_of, rearranged
from tokenspool.worker.kernels.ragged import Ints

# A matmul takes the tile that won at the next of these numbers of rows.
TUNED_ROWS = (16, 64, 128, 256, 512, 1024, 4096)
TUNED_OUTPUTS = 2**26  # The most that a trial may write, as it does so twice, in float32.


class TritonKernels(Kernels):
    name = "triton"

    look_up = staticmethod(look_up)
    add_rms_norm = staticmethod(add_rms_norm)
    rotate_and_store = staticmethod(rotate_and_store)
    route = staticmethod(route)
    mix_experts = staticmethod(mix_experts)
    sigmoid_gate = staticmethod(sigmoid_gate)
    recur = staticmethod(recur)
    process_logits = staticmethod(process_logits)
    sample = staticmethod(sample)
    record_samples = staticmethod(record_samples)
    score = staticmethod(score)
    plan_size = staticmethod(most_words)

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool) -> None:
        self.device = device
        self.dtype = self.activations = dtype
        self._exact = exact
        self._processors = _processors(device, dtype)
        self._graphs = Graphs(device) if device.type == "cuda" else None
        # The interpreter's times say nothing of any tile.
        self.tuner = Tuner(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        self._tiles: dict[Hashable, dict[int, Tile]] = {}  # By shape and kind, then by rows.
        self._stages: dict[tuple[Attention, bool], int] = {}  # The flag is `Batch.decoding`.
        torch.set_float32_matmul_precision("highest")  # Some containers turn TF32 on.

    def pack(self, matrix: Matrix, bias: Tensor | None, gate: Gate | None = None) -> Weight:
        if isinstance(matrix, Tensor):
            matrix = matrix.to(self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.dtype).contiguous()
        outputs = matrix.shape[-2] // (2 if gate else 1)
        return Weight(rearranged(matrix, Tensor.contiguous), bias, outputs, gate)

    def new_cache(self, attention: Attention, pages: int) -> Cache:
        shape = (2, pages, attention.kv_heads, PAGE_TOKENS, attention.head_size)
        return Cache(*torch.empty(shape, dtype=self.dtype, device=self.device))

    def tune(self, matmuls: Iterable[Matmul], attentions: Iterable[Attention]) -> None:
        if self.tuner is None:
            return
        for each in matmuls:
            out_dtype = torch.float32 if each.logits else self.dtype
            if self._for_cublas(matrix := each.weight.matrix, out_dtype) is None:
                self._tiles[matrix.shape, kind_of(matrix)] = {
                    rows: best_tile(self.tuner, self, each.weight, rows, out_dtype)
                    for rows in TUNED_ROWS
                    if rows * matrix.shape[0] <= TUNED_OUTPUTS
                }
        for attention in dict.fromkeys(attentions):
            for decoding in False, True:
                how = decoding, self._exact, self._processors
                stages = best_stages(self.tuner, self, attention, *how)
                self._stages[attention, decoding] = stages
        self.tuner.save()

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None:
        assert isinstance(weight.matrix, Tensor)
        self.gather(weight.matrix, tokens, out)
        if weight.scale != 1:
            out *= weight.scale

    def linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        y = x.new_empty(out.shape[0], 2 * weight.outputs) if weight.gate else out
        if (matrix := self._for_cublas(weight.matrix, y.dtype)) is None:
            matmul(x, weight, y, self._tile(x, weight.matrix))
        elif weight.bias is None:
            y.addmm_(x, matrix.T, beta=0, alpha=weight.scale)
        else:
            torch.addmm(weight.bias, x, matrix.T, beta=weight.scale, alpha=weight.scale, out=y)
        if weight.gate:
            apply_gate(y, weight.gate, out)

    def grouped_linear(self, x: Tensor, weight: Weight, routes: Routes, out: Tensor) -> None:
        if weight.gate:
            both = x.new_empty(out.shape[0], 2 * weight.outputs)
            grouped_matmul(x, routes.rows, weight, routes.starts, both, self._exact)
            apply_gate(both, weight.gate, out)
        else:
            grouped_matmul(x, None, weight, routes.starts, out, self._exact)

    def plan_attention(
        self, attentions: Sequence[Attention], positions: Ints, lengths: Ints, decoding: bool
    ) -> Ints:
        how = self.dtype.itemsize, decoding, self._exact, self._processors
        return plan(attentions, positions, lengths, *how)

    def attend(
        self, qkv: Tensor, attention: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        stages = self._stages.get((attention, batch.decoding), STAGES[0])
        attend(qkv, attention, cache, batch, out, self._exact, self._processors, stages)

    @staticmethod
    def buckets(most: int) -> list[int]:
        """Eight for each doubling, so that past 64 rows under an eighth of a step is padding."""
        sizes = [1, 2, 4, 8]
        while sizes[-1] < most:
            sizes.append(sizes[-1] + max(8, 1 << sizes[-1].bit_length() - 4))
        return [size for size in sizes if size < most] + [most]

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        return self._graphs.capture(step) if self._graphs else super().capture(step)

    def _for_cublas(self, matrix: Matrix, out_dtype: torch.dtype) -> Tensor | None:
        """The matrix if cuBLAS may multiply by it, or None if our own kernel has to."""
        if self._exact or out_dtype != self.dtype or not isinstance(matrix, Tensor):
            return None
        return matrix

    def _tile(self, x: Tensor, matrix: Matrix) -> Tile:
        if tuned := self._tiles.get((matrix.shape, kind_of(matrix))):
            return tuned[min((rows for rows in tuned if rows >= len(x)), default=max(tuned))]
        return untuned_tile(x, matrix.shape[0], self._processors)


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
