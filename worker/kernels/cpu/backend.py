"""Python's side of the C kernels: calls packed as 8-byte words."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenspool.worker.kernels.cpu.build import NATIVE, load_library
from tokenspool.worker.kernels.cpu.packing import Arena, Packer, in_one_block
from tokenspool.worker.kernels.cpu.quantising import quantised
from tokenspool.worker.kernels.interface import (
    Batch,
    Kernels,
    SampleRows,
    Samples,
    Scores,
    SlotTables,
)
from tokenspool.worker.kernels.layers import (
    SILU,
    Activation,
    Attention,
    Cache,
    Gate,
    LayerNorm,
    Recurrence,
    Reduction,
    Rotation,
    Routes,
    Routing,
    States,
    Weight,
)
from tokenspool.worker.kernels.lora import Factors
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.quantised import Format, Matrix, Quantised

Argument = Tensor | int | float | None

KERNELS = (
    *("look_up", "gather", "embed", "linear", "add_rms_norm", "rotate_and_store", "attend"),
    *("route", "grouped_linear", "mix_experts", "sigmoid_gate", "recur", "add_lora"),
    *("process_logits", "sample", "record_samples", "score"),
    *("attend_whole", "add_layer_norm", "activate", "pool"),
    *("add_column_squares", "quantise", "embed_bytes"),
)
CONSTANTS = "lanes", "group_outputs", "strip_inputs", "amx", "formats_by_codes"
# A larger step takes so long that a call from Python for each kernel adds nothing to speak of.
LARGEST_RECORDING = 1024


class CKernels(Kernels):
    """Each call's arguments are in the order of the fields of its struct in the C source."""

    name = "c"
    device = torch.device("cpu")
    activations = torch.float32

    def __init__(self, dtype: torch.dtype, threads: int, target: Sequence[str] = NATIVE) -> None:
        self.dtype = dtype
        self._lanes, group, strip, self.amx, formats = self._start(threads, target)
        self.by_codes = {format for format in Format if formats >> format & 1}
        self._arena = Arena()
        self._packer = Packer(self._arena, dtype, self._lanes, group, strip)
        self._recording: Recording | None = None
        self._updates = torch.empty(0)  # Room for what adapters add before a gate.

    def _start(self, threads: int, target: Sequence[str]) -> list[int]:
        """Load the kernels, and return their `CONSTANTS`."""
        library = load_library(self.dtype == torch.bfloat16, target)
        library.start_threads(threads)
        self._run = library.run
        self._run.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
        self._addresses = {n: ctypes.cast(library[n], ctypes.c_void_p).value for n in KERNELS}
        return [ctypes.c_int64.in_dll(library, name).value for name in CONSTANTS]

    def pack(self, matrix: Matrix, bias: Tensor | None, gate: Gate | None = None) -> Weight:
        return self._packer.pack(matrix, bias, gate)

    def pack_factors(self, a: Tensor, b: Tensor) -> Factors:
        return self._packer.pack_factors(a, b)

    def gather_factors(self, factors: dict[int, Factors]) -> dict[int, Factors]:
        return in_one_block(factors)

    def quantise(self, matrix: Tensor, format: Format) -> Quantised:
        return quantised(matrix, format, self._call)

    def new_cache(self, attention: Attention, pages: int) -> Cache:
        padded = attention.head_size + -attention.head_size % (2 * self._lanes)
        return Cache(
            self._arena.allocate((pages, attention.kv_heads, padded, PAGE_TOKENS), self.dtype),
            self._arena.allocate((pages, attention.kv_heads, PAGE_TOKENS, padded), self.dtype),
        )

    def look_up(self, slots: Tensor, tables: SlotTables, batch: Batch) -> None:
        rows = (slots, batch.positions, batch.tokens, batch.locations, len(slots))
        self._call("look_up", *rows, tables.last_sampled, tables.pages, tables.pages.shape[1])

    def gather(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._call("gather", x, rows, out, *out.shape)

    def embed(self, tokens: Tensor, weight: Weight, out: Tensor) -> None:
        rest = out, *out.shape, float(weight.scale)
        if isinstance(weight.matrix, Tensor):
            self._call("embed", tokens, weight.matrix, *rest)
        else:
            self._call("embed_bytes", tokens, *_stored_fields(weight.matrix), *rest)

    def linear(
        self, x: Tensor, weight: Weight, out: Tensor, adapters: Tensor | None = None
    ) -> None:
        self._multiply(x, weight, None, out, adapters)

    def add_lora(
        self, x: Tensor, weight: Weight, adapters: Tensor, routes: Routes | None, out: Tensor
    ) -> None:
        self._call("add_lora", *_lora_fields(x, weight, adapters, routes, out, written=None))

    def route(self, scores: Tensor, routing: Routing, out: Routes) -> None:
        self._call("route", *out, scores, len(scores), *routing)

    def grouped_linear(
        self, x: Tensor, weight: Weight, routes: Routes, out: Tensor, adapters: Tensor | None = None
    ) -> None:
        self._multiply(x, weight, routes, out, adapters)

    def _multiply(
        self, x: Tensor, weight: Weight, routes: Routes | None, out: Tensor, adapters: Tensor | None
    ) -> None:
        """The matmul applies a gate itself, so for a gated one the adapters have to go first."""
        updates = updated = None
        if adapters is not None and weight.gate:
            updates, updated = self._room_for_updates(len(out), 2 * weight.outputs)
            self._call("add_lora", *_lora_fields(x, weight, adapters, routes, updates, updated))
        fields = *_matmul_fields(x, weight, out), updates, updated
        if routes is None:
            self._call("linear", *fields, None)
        else:
            sources = routes.rows if weight.gate else None
            self._call("grouped_linear", *fields, sources, routes.starts, weight.matrix.shape[0])
        if adapters is not None and not weight.gate:
            self.add_lora(x, weight, adapters, routes, out)

    def _room_for_updates(self, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """And for a mark on each row. Recordings keep older buffers alive, so it grows in leaps."""
        size = rows * columns
        if size + rows > len(self._updates):
            self._updates = torch.empty(4 * (size + rows))
        return self._updates[:size].view(rows, columns), self._updates[size:].view(torch.int32)

    def mix_experts(self, x: Tensor, routes: Routes, shared: Tensor | None, out: Tensor) -> None:
        self._call("mix_experts", *routes, x, shared, out, *out.shape, routes.places.shape[1])

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> None:
        self._call("sigmoid_gate", x, gates, *x.shape, gates.shape[1])

    def recur(
        self, x: Tensor, recurrence: Recurrence, states: States, batch: Batch, out: Tensor
    ) -> None:
        assert batch.states
        layer, where = recurrence, (x, out, *states, batch.starts, *batch.states)
        weights = layer.taps, layer.rates, layer.offsets, layer.norm_weight
        heads = layer.key_heads, layer.heads, layer.key_size, layer.value_size
        sizes = len(batch.states.sources), *heads, layer.convolved, layer.inputs
        self._call("recur", *where, *weights, *sizes, float(layer.eps))

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, norm_weight: Tensor, eps: float, out: Tensor
    ) -> None:
        self._call("add_rms_norm", residual, delta, norm_weight, out, *out.shape, float(eps))

    def rotate_and_store(
        self,
        qkv: Tensor,
        attention: Attention,
        rotation: Rotation | None,
        cache: Cache,
        batch: Batch,
    ) -> None:
        how: tuple[Argument, ...] = (None, None, None, None, 0, 0.0, False)
        if rotation is not None:
            tensors = rotation.table, rotation.q_norm, rotation.k_norm, rotation.q_scales
            how = (*tensors, rotation.table.shape[1], float(rotation.eps), rotation.v_normed)
        rows = (
            qkv,
            batch.positions,
            batch.locations,
            qkv.shape[0],
            attention.heads,
            attention.stores,
        )
        self._call("rotate_and_store", *_cache_fields(cache, attention), *rows, *how)

    def attend(
        self, qkv: Tensor, attention: Attention, cache: Cache, batch: Batch, out: Tensor
    ) -> None:
        where = (batch.positions, batch.horizons, batch.starts, batch.page_starts, batch.pages)
        sizes = (batch.page_starts.shape[0], attention.heads, attention.qkv_size, attention.window)
        scores = (float(attention.scale), float(attention.soft_cap), attention.sinks)
        self._call("attend", *_cache_fields(cache, attention), qkv, out, *where, *sizes, *scores)

    def attend_whole(
        self, qkv: Tensor, attention: Attention, starts: Tensor, longest: int, out: Tensor
    ) -> None:
        shape = len(starts) - 1, attention.heads, attention.head_size
        self._call("attend_whole", qkv, out, starts, *shape, float(attention.scale))

    def add_layer_norm(self, x: Tensor, delta: Tensor, norm: LayerNorm) -> None:
        self._call("add_layer_norm", x, delta, norm.weight, norm.bias, *x.shape, float(norm.eps))

    def activate(self, x: Tensor, activation: Activation) -> None:
        self._call("activate", x, *x.shape, activation)

    def pool(self, x: Tensor, spans: Tensor, reduction: Reduction, out: Tensor) -> None:
        self._call("pool", x, spans, out, *out.shape, reduction)

    def process_logits(
        self, logits: Tensor, rows: SampleRows, tables: SlotTables, parameters: Tensor
    ) -> None:
        self._call("process_logits", *_slot_fields(logits, rows, tables), parameters)

    def sample(self, logits: Tensor, parameters: Tensor, out: Samples) -> None:
        self._call("sample", logits, parameters, *out, *logits.shape)

    def record_samples(
        self, logits: Tensor, rows: SampleRows, tables: SlotTables, samples: Samples
    ) -> None:
        self._call("record_samples", *_slot_fields(logits, rows, tables), *samples)

    def score(
        self, logits: Tensor, rows: Tensor, targets: Tensor, tops: Tensor, out: Scores
    ) -> None:
        sizes = len(rows), logits.shape[1], out.top_ids.shape[1]
        self._call("score", logits, rows, targets, tops, *out, *sizes)

    def buckets(self, most: int) -> list[int]:
        # A padding row would cost a CPU as much as a real one, and a recording costs nothing.
        return list(range(1, min(most, LARGEST_RECORDING) + 1))

    def capture(self, step: Callable[[], object]) -> Callable[[], None]:
        recording = self._recording = Recording(self._run)
        try:
            step()
        finally:
            self._recording = None
        return recording.replay

    def in_order(self, action: Callable[[], object]) -> None:
        if self._recording is None:
            action()
        else:
            self._recording.add_action(action)

    def _call(self, kernel: str, *arguments: Argument) -> None:
        layout = "".join(["d" if type(each) is float else "q" for each in arguments])
        values = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in arguments]
        words = struct.pack("qq" + layout, self._addresses[kernel], len(values), *values)
        if self._recording is None:
            self._run(words, len(words))
        else:
            self._recording.add_call(words, arguments)


class Recording:
    """A step's kernel calls. Those between two of PyTorch's actions are replayed in one C call."""

    def __init__(self, run: Callable[[bytes, int], object]) -> None:
        self._run = run
        self._earlier: list[Callable[[], object]] = []
        self._program = b""
        self._alive: dict[int, Argument] = {}  # A program holds only the addresses of its tensors.

    def add_call(self, words: bytes, arguments: Iterable[Argument]) -> None:
        self._program += words
        self._alive.update((id(each), each) for each in arguments)

    def add_action(self, action: Callable[[], object]) -> None:
        self._earlier += partial(self._run, self._program, len(self._program)), action
        self._program = b""

    def replay(self) -> None:
        for each in self._earlier:
            each()
        self._run(self._program, len(self._program))


def _matmul_fields(x: Tensor, weight: Weight, out: Tensor) -> tuple[Argument, ...]:
    sizes = len(out), x.shape[1], weight.outputs, weight.gate is not None
    factors = map(float, (*(weight.gate or SILU), weight.scale))
    return (x, *_stored_fields(weight.matrix), weight.bias, out, *sizes, *factors)


def _lora_fields(
    x: Tensor,
    weight: Weight,
    adapters: Tensor,
    routes: Routes | None,
    out: Tensor,
    written: Tensor | None,
) -> tuple[Argument, ...]:
    lora = weight.lora
    assert lora
    rows = (x, None) if x.ndim == 2 else (None, x)
    table = lora.entries, lora.table.entries.shape[1], lora.projections, lora.device_edges
    places = (routes.rows, routes.starts, bool(weight.gate)) if routes else (None, None, False)
    inputs = x.shape[1] if x.ndim == 2 else weight.all_outputs
    return (*rows, adapters, *table, *places, out, written, len(out), inputs, float(weight.scale))


def _stored_fields(matrix: Matrix) -> tuple[Argument, ...]:
    if isinstance(matrix, Tensor):
        return matrix, 0, 0, None, None, None, None
    kind = matrix.format, matrix.group
    return matrix.codes, *kind, matrix.scales, matrix.zeros, matrix.order, matrix.balance


def _cache_fields(cache: Cache, attention: Attention) -> tuple[Argument, ...]:
    sizes = attention.kv_heads, attention.head_size, cache.values.shape[-1]
    return (*cache, *sizes, cache.keys.stride(0))


def _slot_fields(logits: Tensor, rows: SampleRows, tables: SlotTables) -> tuple[Argument, ...]:
    own = tables.last_sampled, tables.settings, tables.masks, tables.biases, tables.counts
    return (logits, *logits.shape, *rows, *own, tables.raw_logits)
