"""The ways in which a matmul can be cut into programs, and which are worth trying when."""

from bisect import bisect_left
from typing import NamedTuple, TypeGuard

from torch import Tensor

from tokenspool.worker.kernels.cuda.jit import blocks
from tokenspool.worker.kernels.quantised import Format, Matrix, Quantised


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    lean: bool = False  # Its loop is that of few_rows.py.
    splits: int = 1  # How many programs share each of its sums. Only a lean tile can have several.


# In place of a tile: cuBLAS multiplies, and quantised weights are first decoded into a buffer.
CUBLAS = None
Way = Tile | None

NARROW = Tile(64, 32, warps=4, stages=6)  # Many programs, each with many reads in flight.
WIDE = Tile(128, 128, warps=8, stages=3)
# With under 64 rows, Hopper uses another matrix instruction, which may round differently. Under
# `exact`, tuning takes such a tile only where it has seen the bits of NARROW.
SHORT = Tile(16, 64, warps=4, stages=6)
TILES = (
    *(NARROW, Tile(16, 32, 2, 6), SHORT, Tile(64, 64, 4, 5), Tile(64, 128, 4, 4)),
    *(WIDE, Tile(128, 128, 4, 4), Tile(128, 256, 8, 3)),
)
LEAN = Tile(16, 128, warps=4, stages=4, lean=True)
# Each group of inputs has a cost of its own, so with small groups more outputs share it.
WIDE_LEAN, SMALL_GROUP = Tile(16, 256, warps=4, stages=3, lean=True), 64
TALL_LEAN = Tile(64, 128, warps=8, stages=3, lean=True)
LEAN_MULTIPLE = 32  # Of the inputs and of the groups that a lean tile takes.
MOST_SPLITS, FEWEST_INPUTS = 16, 256  # Of a sum, and of a split.

# A step takes the way that was chosen for the next of these numbers of rows, or for the last.
ROW_STEPS = (16, 64, 128, 256, 512, 1024, 4096)
EXPERT_ROW_STEPS = (16, 64, 256)  # These count the rows of an average expert.


def row_steps(matrix: Matrix) -> tuple[int, ...]:
    return ROW_STEPS if len(matrix.shape) == 2 else EXPERT_ROW_STEPS


def row_step(matrix: Matrix, rows: int) -> int:
    steps = row_steps(matrix)
    return steps[min(bisect_left(steps, rows), len(steps) - 1)]


class Tiling(NamedTuple):
    itemsize: int  # Of the activations.
    processors: int
    exact: bool
    cublas: bool  # Whether it is on offer.

    def untuned(self, matrix: Matrix, rows: int) -> Way:
        *experts, outputs, _ = matrix.shape
        if self._may_be_lean(matrix) and rows <= LEAN.rows:
            return self._lean(matrix, rows, waves=2)
        if self.cublas and not experts and rows > WIDE.rows:
            return CUBLAS
        if self.itemsize > 2:
            return NARROW
        if experts and rows <= SHORT.rows and not self.exact:
            return SHORT
        programs = blocks(rows, WIDE.rows) * blocks(outputs, WIDE.columns)
        fills = experts or programs >= self.processors // 2
        return WIDE if rows > NARROW.rows and fills else NARROW

    def candidates(self, matrix: Matrix, rows: int) -> list[Way]:
        """The ways that are worth timing. The others' results are compared with the first's."""
        ways: list[Way] = [NARROW]
        for tile in TILES:
            # Float32 runs without the matrix units, and a wide tile of it overflows the registers.
            fits = self.itemsize == 2 or tile.rows * tile.columns <= 64 * 32
            if fits and rows / 16 <= tile.rows <= max(rows, 64):
                ways.append(tile)
        if self._may_be_lean(matrix) and rows <= 2 * TALL_LEAN.rows:
            ways += [self._lean(matrix, rows, waves) for waves in (0, 1, 2, 4)]
        if self.cublas and len(matrix.shape) == 2:
            ways.append(CUBLAS)
        return [*dict.fromkeys(ways)]

    def _may_be_lean(self, matrix: Matrix) -> TypeGuard[Quantised]:
        if isinstance(matrix, Tensor) or self.exact or self.itemsize > 2:
            return False
        whole = matrix.group % LEAN_MULTIPLE == matrix.shape[-1] % LEAN_MULTIPLE == 0
        return whole and matrix.format is not Format.INT8

    def _lean(self, matrix: Quantised, rows: int, waves: int) -> Tile:
        """Split the sums until each multiprocessor has `waves` programs. Experts have enough."""
        *experts, outputs, inputs = matrix.shape
        tile = WIDE_LEAN if matrix.group <= SMALL_GROUP else LEAN
        tile = tile if rows <= tile.rows else TALL_LEAN
        wanted = 1 if experts else waves * self.processors // blocks(outputs, tile.columns)
        return tile._replace(splits=max(min(wanted, inputs // FEWEST_INPUTS, MOST_SPLITS), 1))
