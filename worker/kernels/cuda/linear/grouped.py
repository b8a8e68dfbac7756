"""One matmul for all of a layer's experts.

Only the number of rows shapes a launch. Which expert has how many is data on the device, so the
host never waits for it, and one graph serves any routing.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import blocks, jit, power_of_two
from tokenspool.worker.kernels.cuda.linear.matmul import launch_tiles, write_tile
from tokenspool.worker.kernels.cuda.linear.quantised import order_of
from tokenspool.worker.kernels.cuda.linear.tiles import Tile
from tokenspool.worker.kernels.layers import Routes, Weight


def grouped_matmul(x: Tensor, weight: Weight, routes: Routes, out: Tensor, tile: Tile) -> None:
    places, (experts, outputs, _), starts = out.shape[0], weight.matrix.shape, routes.starts
    sources = routes.rows if weight.gate else None
    if (order := order_of(weight.matrix)) is not None:
        every = torch.arange(places, dtype=starts.dtype, device=starts.device)
        own_order = order[torch.searchsorted(starts, every, right=True) - 1].long()
        x, sources = (x if sources is None else x[sources]).gather(1, own_order), None
    most_tiles = places // tile.rows + min(experts, places)  # Each expert's last may be partial.
    kernel = _grouped_matmul[most_tiles * blocks(outputs, tile.columns),]
    launch_tiles(kernel, x, weight, out, tile, sources, starts, experts, power_of_two(experts))


@jit()
def _grouped_matmul(
    sources: tl.tensor,  # Which row of x each place reads, if not the one of its own number.
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    x: tl.tensor,
    matrices: tl.tensor,  # [experts, outputs, inputs], or their codes
    scales: tl.tensor,
    zeros: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    inputs: tl.int32,
    outputs: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    LEAN: tl.constexpr,
) -> None:
    # Each expert's places are cut into tiles. Find the expert that has this program's tile.
    across, every = tl.cdiv(outputs, COLUMNS), tl.arange(0, WIDTH)
    tile, real = tl.program_id(0) // across, every < EXPERTS
    tiles = tl.cdiv(tl.load(starts + every + 1, real, 0) - tl.load(starts + every, real, 0), ROWS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    first = tl.load(starts + expert) + (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    place = first + tl.arange(0, ROWS)[:, None]
    live = place < tl.load(starts + expert + 1)
    row = place if sources is None else tl.load(sources + place, live, 0)
    write_tile(
        row, place, live, expert, tl.program_id(0) % across * COLUMNS,
        x, matrices, scales, zeros, biases, out, scale, inputs, outputs,
        ROWS, COLUMNS, DEPTH, FORMAT, GROUP, RUN, LEAN,
    )  # fmt: skip
