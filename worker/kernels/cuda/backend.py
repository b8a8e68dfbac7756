"""Python's side of the Triton kernels. None of them waits for the device."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.schemas.operations import Choices
from tokenspool.worker.kernels.cuda.attention.kernel import QueryTile, attend, plan, query_tiles
from tokenspool.worker.kernels.cuda.attention.whole import attend_whole
from tokenspool.worker.kernels.cuda.attention.work_list import most_words
from tokenspool.worker.kernels.cuda.encoding import activate, add_layer_norm, pool
from tokenspool.worker.kernels.cuda.graphs import Graphs
from tokenspool.worker.kernels.cuda.linear.grouped import grouped_matmul
from tokenspool.worker.kernels.cuda.linear.matmul import matmul
from tokenspool.worker.kernels.cuda.linear.quantised import decoded, order_of
from tokenspool.worker.kernels.cuda.linear.tiles import CUBLAS, Tiling, Way, row_step, row_steps
from tokenspool.worker.kernels.cuda.lora import add_lora
from tokenspool.worker.kernels.cuda.recurrence import recur
from tokenspool.worker.kernels.cuda.routing import mix_experts, route
from tokenspool.worker.kernels.cuda.rows import (
    add_rms_norm,
    apply_gate,
    look_up,
    rotate_and_store,
    sigmoid_gate,
)
from tokenspool.worker.kernels.cuda.sampling.logits import sample, score
from tokenspool.worker.kernels.cuda.sampling.logits_processors import process_logits, record_samples
from tokenspool.worker.kernels.cuda.trial_steps import attention_step, matmul_step
from tokenspool.worker.kernels.cuda.tuning import Tuner
from tokenspool.worker.kernels.interface import Batch
from tokenspool.worker.kernels.layers import Attention, Cache, Matmul, Routes, Weight
from tokenspool.worker.kernels.library import backend as library
from tokenspool.worker.kernels.library.fallbacks import MixedKernels
from tokenspool.worker.kernels.ragged import Ints

TUNED_OUTPUTS = 2**25  # The most that a trial may write, as it does so twice, in float32.
DECODED_AT_ONCE = 2**26  # Weights, for cuBLAS. Enough for one product to fill the largest GPU.
WAYS_OUT = "use --engine vllm, or --kernels all=library, which is slow"


class TritonKernels(MixedKernels):
    name = "triton"

    look_up = staticmethod(look_up)
    add_rms_norm = staticmethod(add_rms_norm)
    rotate_and_store = staticmethod(rotate_and_store)
    route = staticmethod(route)
    mix_experts = staticmethod(mix_experts)
    apply_gate = staticmethod(apply_gate)
    sigmoid_gate = staticmethod(sigmoid_gate)
    add_lora = staticmethod(add_lora)
    recur = staticmethod(recur)
    attend_whole = staticmethod(attend_whole)
    add_layer_norm = staticmethod(add_layer_norm)
    activate = staticmethod(activate)
    pool = staticmethod(pool)
    process_logits = staticmethod(process_logits)
    sample = staticmethod(sample)
    record_samples = staticmethod(record_samples)
    score = staticmethod(score)
    plan_size = staticmethod(most_words)

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        exact: bool,
        choices: Choices | None = None,
        tuned: bool = True,
    ) -> None:
        super().__init__(device, dtype, choices or {})
        self.exact, gpu = exact, device.type == "cuda"
        cublas = not exact and self.choices.get("matmul") != "own"
        self.tiling = Tiling(dtype.itemsize, _processors(device, dtype), exact, cublas)
        self.graphs = Graphs(device) if gpu else None
        # The interpreter's times say nothing of any tile.
        self.tuner = Tuner(torch.cuda.get_device_name(device), exact) if gpu and tuned else None
        self._ways: dict[tuple[Hashable, int], Way] = {}  # By `Weight.kind` and by rows.
        self._tiles: dict[tuple[Attention, bool], QueryTile] = {}  # By `Batch.decoding` too.

    def tune(self, shape: Matmul | Attention) -> None:
        if self.tuner is None:
            return
        if isinstance(shape, Attention):
            self._tune_attention(self.tuner, shape)
        elif self._has_tiles(shape):
            self._tune_matmul(self.tuner, shape)

    def row_steps(self, matmul: Matmul) -> Sequence[int]:
        steps = row_steps(matmul.weight.matrix)[:-1] if self._has_tiles(matmul) else ()
        way = partial(self._way, matmul.weight)
        return [rows for rows in steps if way(rows) != way(rows + 1)]

    def multiply(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        way = CUBLAS if self._needs_no_tile(weight, out.dtype) else self._way(weight, len(x))
        self._multiply(x, weight, None, out, way)

    def grouped_multiply(self, x: Tensor, weight: Weight, routes: Routes, out: Tensor) -> None:
        rows = -(-len(out) // weight.matrix.shape[0])
        self._multiply(x, weight, routes, out, self._way(weight, rows))

    def plan_attention(
        self,
        attentions: Sequence[Attention],
        positions: Ints,
        lengths: Ints,
        decoding: bool,
        sees_ahead: bool = False,
    ) -> Ints:
        tiles = {each: self._tile(each, decoding) for each in set(attentions)}
        return plan(tiles, positions, lengths, self.exact, self.tiling.processors, sees_ahead)

    def attend(  # type: ignore[override]
        self, qkv: Tensor, attention: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        tile = self._tile(attention, batch.decoding)
        attend(qkv, attention, cache, batch, out, self.exact, self.tiling.processors, tile)

    def buckets(self, most: int) -> list[int]:
        return graph_sizes(most) if self.capturable else []

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        return self.graphs.capture(step) if self.graphs else super().capture(step)

    def _has_tiles(self, shape: Matmul) -> bool:
        operation = "matmul" if len(shape.weight.matrix.shape) == 2 else "experts"
        dtype = torch.float32 if shape.logits else self.dtype
        return operation not in self.library and not self._needs_no_tile(shape.weight, dtype)

    def _needs_no_tile(self, weight: Weight, out_dtype: torch.dtype) -> bool:
        """Whether it is the kind of matmul that cuBLAS is made for, and may have."""
        plain = isinstance(weight.matrix, Tensor) and weight.matrix.ndim == 2
        return self.tiling.cublas and plain and out_dtype == self.dtype

    def _way(self, weight: Weight, rows: int) -> Way:
        key = weight.kind, (rows := row_step(weight.matrix, rows))
        return self._ways[key] if key in self._ways else self.tiling.untuned(weight.matrix, rows)

    def _tile(self, attention: Attention, decoding: bool) -> QueryTile:
        if (key := (attention, decoding)) not in self._tiles:
            self._tiles[key] = query_tiles(attention, self.dtype.itemsize, decoding, self.exact)[0]
        return self._tiles[key]

    def _multiply(
        self, x: Tensor, weight: Weight, routes: Routes | None, out: Tensor, way: Way
    ) -> None:
        if routes is not None:
            assert way
            grouped_matmul(x, weight, routes, out, way)
            return
        if (order := order_of(weight.matrix)) is not None:
            x = x.index_select(1, order)
        if way:
            matmul(x, weight, out, way)
        else:
            library.multiply(x, weight, out, partial(decoded, dtype=self.dtype), DECODED_AT_ONCE)

    def _tune_matmul(self, tuner: Tuner, shape: Matmul) -> None:
        weight, dtype = shape.weight, torch.float32 if shape.logits else self.dtype
        for rows in row_steps(weight.matrix):
            if rows * weight.matrix.shape[:-1].numel() > TUNED_OUTPUTS:
                break
            run = matmul_step(self, weight, rows, self._multiply)
            self._ways[weight.kind, rows] = tuner.choose(
                f"{rows} rows by {weight.kind}, from {self.dtype} to {dtype}",
                self.tiling.candidates(weight.matrix, rows),
                # Rounding to 16 bits would hide most other orders of a sum.
                result=partial(run, dtype=torch.float32 if self.exact else dtype),
                launch=partial(run, dtype=dtype),
            )

    def _tune_attention(self, tuner: Tuner, attention: Attention) -> None:
        for decoding in () if "attention" in self.library else (False, True):
            run = attention_step(self, attention, decoding, self.exact, self.tiling.processors)
            tiles = query_tiles(attention, self.dtype.itemsize, decoding, self.exact)
            key = f"{attention} in {self.dtype}, {decoding=}"
            self._tiles[attention, decoding] = tuner.choose(key, tiles, result=run, launch=run)


def graph_sizes(most: int) -> list[int]:
    """Eight for each doubling, so that past 64 rows under an eighth of a step is padding."""
    sizes = [1, 2, 4, 8]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + max(8, 1 << sizes[-1].bit_length() - 4))
    return [size for size in sizes if size < most] + [most]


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
        has = f"{gpu.name} has {gpu.major}.{gpu.minor}"
        raise SetupError(f"our GPU kernels need compute capability 8.0, and {has}; {WAYS_OUT}")
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It builds a C extension here, and that can fail in any way.
        needs = f"install a C compiler and Python's headers, or {WAYS_OUT}"
        raise SetupError(f"Triton cannot start: {first_line(error)}; {needs}") from error
    return int(gpu.multi_processor_count)
