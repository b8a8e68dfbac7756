"""What a step costs on this device, by its number of rows."""

from collections import deque
from typing import NamedTuple

RECENT_STEPS, NARROW_ROWS = 16, 2


class StepCost(NamedTuple):
    """A step takes the longer of two times: to read the weights, and to do its rows' arithmetic."""

    least: float  # Seconds.
    free_rows: float  # How many rows the device can compute in that time.

    @property
    def row(self) -> float:
        return self.least / self.free_rows

    def of(self, rows: float) -> float:
        return max(self.least, rows * self.row)


UNKNOWN = StepCost(least=3600, free_rows=1)  # Any real step beats it.


class RecentCost:
    """A `StepCost` that follows the steps that jobs run, from the first prompt on.

    Other work on the machine only ever makes a step slower. So each of the two times is the best
    of the recent steps that bear on it: those of its own kind, and any that beat it.
    """

    def __init__(self, first: StepCost = UNKNOWN) -> None:
        self.cost = first
        self._least, self._row = (deque([each], RECENT_STEPS) for each in (first.least, first.row))

    def observe(self, rows: int, logit_rows: int, seconds: float) -> None:
        # A prompt's rows skip the output head, and fill their tiles. So they count as half.
        counted = (rows + logit_rows) / 2
        if rows <= NARROW_ROWS or seconds < self.cost.least:
            self._least.append(seconds)
        if counted >= 2 * self.cost.free_rows or seconds < counted * self.cost.row:
            self._row.append(seconds / counted)
        least = min(self._least)
        self.cost = StepCost(least, max(least / min(self._row), 1))
