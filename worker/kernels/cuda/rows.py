"""Kernels that take one token at a time, so that a row's bits never depend on its batch."""

import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import (
    INFINITY,
    LAST_SAMPLED,
    PAGE,
    blocks,
    jit,
    power_of_two,
)
from tokenspool.worker.kernels.interface import Batch, SlotTables
from tokenspool.worker.kernels.layers import Attention, Cache, Gate, Rotation

GATE_BLOCK, LOOK_UP_BLOCK = 1024, 128


def look_up(slots: Tensor, tables: SlotTables, batch: Batch) -> None:
    rows = slots.shape[0]
    _look_up[blocks(rows, LOOK_UP_BLOCK),](
        *(slots, batch.positions, batch.tokens, batch.locations, rows),
        *(tables.last_sampled, tables.pages, tables.pages.shape[1], LOOK_UP_BLOCK),
    )


def add_rms_norm(
    residual: Tensor, delta: Tensor | None, norm_weight: Tensor, eps: float, out: Tensor
) -> None:
    rows, size = residual.shape
    width = power_of_two(size)
    warps = min(max(width // 256, 1), 8)
    _add_rms_norm[rows,](residual, delta, norm_weight, out, eps, size, width, num_warps=warps)


def apply_gate(both: Tensor, how: Gate, out: Tensor) -> None:
    rows, size = out.shape
    _gate[rows, blocks(size, GATE_BLOCK)](both, out, *how, size, GATE_BLOCK)


def sigmoid_gate(x: Tensor, gates: Tensor) -> None:
    rows, size = x.shape
    _sigmoid_gate[rows, blocks(size, GATE_BLOCK)](x, gates, size, gates.shape[1], GATE_BLOCK)


def rotate_and_store(
    qkv: Tensor, attention: Attention, rotation: Rotation | None, cache: Cache, batch: Batch
) -> None:
    how: tuple[Tensor | float | None, ...] = (None, None, None, None, 0.0, 0, False)
    if rotation is not None:
        tensors = rotation.table, rotation.q_norm, rotation.k_norm, rotation.q_scales
        how = (*tensors, rotation.eps, rotation.table.shape[1], rotation.v_normed)
    shape = attention.heads, attention.kv_heads, attention.head_size
    _rotate_and_store[qkv.shape[0],](
        *(qkv, *cache, batch.positions, batch.locations, *how, attention.stores),
        *(cache.keys.stride(0), *shape, *map(power_of_two, shape)),
    )


@jit("slots", "positions", "tokens", "locations", "rows", "pages_per_slot")
def _look_up(
    slots: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    locations: tl.tensor,
    rows: tl.int32,
    last_sampled: tl.tensor,
    pages: tl.tensor,
    pages_per_slot: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = row < rows
    slot, position = tl.load(slots + row, inside, 0), tl.load(positions + row, inside, 0)
    page = tl.load(pages + slot * pages_per_slot + position // PAGE)
    tl.store(locations + row, page * PAGE + position % PAGE, inside)
    unseen = tl.load(tokens + row, inside, 0) == LAST_SAMPLED
    tl.store(tokens + row, tl.load(last_sampled + slot), unseen)


@jit()
def _add_rms_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    norm_weights = tl.load(norm_weight + column, inside, 0.0).to(tl.float32)
    row = tl.load(residual + at, inside, 0.0)
    if delta is not None:
        row = (row.to(tl.float32) + tl.load(delta + at, inside, 0.0).to(tl.float32)).to(row.dtype)
    wide = row.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / SIZE + eps) * norm_weights, inside)
    if delta is not None:
        tl.store(residual + at, row, inside)


@jit()
def _gate(
    both: tl.tensor,
    out: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * SIZE
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < SIZE
    gates = tl.load(both + 2 * start + column, inside, 0.0).to(tl.float32)
    ups = tl.load(both + 2 * start + SIZE + column, inside, 0.0).to(tl.float32)
    if LIMIT < INFINITY:  # These comparisons keep a NaN.
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        ups = tl.where(ups > LIMIT, LIMIT, tl.where(ups < -LIMIT, -LIMIT, ups))
    if SHIFT != 0:
        ups += SHIFT
    opening = gates * SLOPE if CUBIC == 0 else gates * (SLOPE + CUBIC * gates * gates)
    tl.store(out + start + column, gates / (1 + tl.exp(-opening)) * ups, inside)


@jit()
def _sigmoid_gate(
    x: tl.tensor, gates: tl.tensor, SIZE: tl.constexpr, GATES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = x + row * SIZE + column, column < SIZE
    opening = tl.load(gates + row * GATES + column % GATES, inside, 0.0).to(tl.float32)
    tl.store(at, tl.load(at, inside, 0.0).to(tl.float32) / (1 + tl.exp(-opening)), inside)


@jit("positions", "locations")
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    locations: tl.tensor,
    table: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    q_scales: tl.tensor,
    eps: tl.float32,
    TURNED: tl.constexpr,
    V_NORMED: tl.constexpr,
    STORES: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    Q_ROWS: tl.constexpr,
    KV_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * ((HEADS + (2 * KV_HEADS if STORES else 0)) * SIZE)
    column = tl.arange(0, WIDTH)[None, :]
    if table is not None:
        position = tl.load(positions + token).to(tl.int64)
        angles = table + position * TURNED
        q = _rotated(row, angles, q_norm, eps, TURNED, HEADS, SIZE, Q_ROWS, WIDTH)
        if q_scales is not None:
            q *= tl.load(q_scales + position)
        q_head = tl.arange(0, Q_ROWS)[:, None]
        tl.debug_barrier()  # Q is overwritten, and each thread has read other threads' columns.
        tl.store(row + q_head * SIZE + column, q, (q_head < HEADS) & (column < SIZE))
    if STORES:
        head, k_heads = tl.arange(0, KV_ROWS)[:, None], row + HEADS * SIZE
        inside = (head < KV_HEADS) & (column < SIZE)
        v = tl.load(k_heads + (KV_HEADS + head) * SIZE + column, inside, 0.0).to(tl.float32)
        if V_NORMED:
            v *= tl.rsqrt(tl.sum(v * v, 1, keep_dims=True) / SIZE + eps)
        if table is None:
            k = tl.load(k_heads + head * SIZE + column, inside, 0.0).to(tl.float32)
        else:
            k = _rotated(k_heads, angles, k_norm, eps, TURNED, KV_HEADS, SIZE, KV_ROWS, WIDTH)
        # A bad value's fault moves to its key. The reference says why.
        sound, location = tl.abs(v) < INFINITY, tl.load(locations + token).to(tl.int64)
        at = location // PAGE * PAGE_STRIDE + (head * PAGE + location % PAGE) * SIZE + column
        tl.store(keys + at, tl.where(sound, k, float("nan")), inside)
        tl.store(values + at, tl.where(sound, v, 0.0), inside)


@jit()
def _rotated(
    heads: tl.tensor,
    angles: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.float32,
    TURNED: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, WIDTH] float32. RoPE turns each of the first TURNED columns with its partner."""
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    partner, angle = (column + TURNED // 2) % TURNED, column % (TURNED // 2)
    inside = (head < HEADS) & (column < SIZE)
    own = tl.load(heads + head * SIZE + column, inside, 0.0).to(tl.float32)
    other = tl.load(heads + head * SIZE + partner, inside, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
        own *= scale * tl.load(norm_weight + column % SIZE).to(tl.float32)
        other *= scale * tl.load(norm_weight + partner).to(tl.float32)
    cos, sin = tl.load(angles + angle), tl.load(angles + TURNED // 2 + angle)
    turned = own * cos + other * tl.where(column < TURNED // 2, -sin, sin)
    return turned if TURNED == SIZE else tl.where(column < TURNED, turned, own)
