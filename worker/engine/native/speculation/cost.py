"""What a step costs on this device, by its number of rows."""

import math
import time
from typing import NamedTuple

import numpy as np
import torch

from tokenspool.worker.engine.native.device.runner import Runner
from tokenspool.worker.engine.native.step_builder import StepBuilder
from tokenspool.worker.kernels.slots import PADDING_SLOT

TRIALS, TRIAL_SECONDS = 4, 0.5  # Of each size, whichever ends first.


class StepCost(NamedTuple):
    """A step takes the longer of two times: to read the weights, and to do its rows' arithmetic."""

    least: float  # Seconds.
    free_rows: float  # How many rows the device can compute in that time.

    @property
    def row(self) -> float:
        return self.least / self.free_rows

    def of(self, rows: float) -> float:
        return max(self.least, rows * self.row)


@torch.inference_mode()
def measure_cost(runner: Runner, most_rows: int) -> StepCost:
    """Time larger and larger steps of padding, until their arithmetic is what counts."""
    least = seconds = _time_step(runner, rows := 1)
    while seconds < 2 * least and rows < most_rows:
        seconds = _time_step(runner, rows := min(4 * rows, most_rows))
    # Had the device been busy at first, rows would seem cheaper than they are from now on.
    least = min(least, seconds, _time_step(runner, 1))
    return StepCost(least, rows * least / seconds)


def _time_step(runner: Runner, rows: int) -> float:
    builder = StepBuilder(rows, rows, vocabulary=0)
    builder.add_decodes([], np.full(rows, PADDING_SLOT, np.int32), np.zeros(rows, np.int32))
    step, best, deadline = builder.build().step, math.inf, time.perf_counter() + TRIAL_SECONDS
    step.tokens[:] = np.arange(rows) % runner.model.vocabulary  # Or all would choose one expert.
    for _ in range(TRIALS):
        started = time.perf_counter()
        runner.forward(step)
        runner.sample(step, masks=None).wait()
        best = min(best, time.perf_counter() - started)
        if time.perf_counter() > deadline:
            break
    return best
