"""Choosing among tiles by timing them on this GPU, once. Under `exact`, no bit may change."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import triton
from torch import Tensor

from tokenspool.worker.kernels.check.comparison import TOLERANCE, worst_error
from tokenspool.worker.kernels.interface import KernelError
from tokenspool.worker.kernels.user_cache import cache_folder

log = logging.getLogger(__name__)

VERSION = 1  # Of the file, which is {key: the index of the option that won}. It is in the name.
Option = TypeVar("Option")


def milliseconds(launch: Callable[[], object]) -> float:
    """Time a launch with a cold L2 cache, as in a step, where each weight is read once."""
    return float(triton.testing.do_bench(launch, warmup=1, rep=5, return_mode="median"))


class Tuner:
    def __init__(
        self,
        card: str,
        exact: bool,
        measure: Callable[[Callable[[], object]], float] = milliseconds,
    ) -> None:
        # Another compiler, or other kernels or options, could make another choice, or a wrong one.
        name = hashlib.sha256(f"{card} {triton.__version__} {exact=}".encode())
        for source in sorted(Path(__file__).parent.rglob("*.py")):
            name.update(source.read_bytes())
        self.path = cache_folder() / f"tiles-{VERSION}-{name.hexdigest()[:24]}.json"
        self._card, self._exact, self._measure, self._announced = card, exact, measure, False
        self._choices = self._read()

    def choose(
        self,
        key: str,
        options: Sequence[Option],
        result: Callable[[Option], Tensor],
        launch: Callable[[Option], object],
    ) -> Option:
        """The option that `launch` is fastest with, of those whose `result` is the first one's."""
        kept = self._choices.get(key)
        if type(kept) is not int or kept not in range(len(options)):
            if not self._announced:
                log.info("tuning the kernels for %s; later starts will not have to", self._card)
            expected, times = result(options[0]), {}
            for index, option in enumerate(options):
                try:
                    if self._agree(result(option), expected):
                        times[index] = self._measure(partial(launch, option))
                except KernelError as error:
                    too_large = isinstance(error.__cause__, triton.OutOfResources)  # As is usual.
                    level = logging.DEBUG if too_large else logging.INFO
                    log.log(level, "tuning does without %s: %s", option, error)
            self._choices[key] = min(times, key=times.__getitem__, default=0)
            self._save()
            self._announced = True
        return options[self._choices[key]]

    def _agree(self, actual: Tensor, expected: Tensor) -> bool:
        if self._exact:
            return torch.equal(actual, expected)
        return worst_error(actual, expected) < TOLERANCE[torch.bfloat16]

    def _save(self) -> None:
        """Workers that start together may overwrite each other, which costs one more tuning."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(f".{os.urandom(4).hex()}")
            draft.write_text(json.dumps(self._read() | self._choices))
            draft.replace(self.path)
        except OSError as error:
            if not self._announced:
                log.warning("Every start will tune the kernels again: %s", error)

    def _read(self) -> dict[str, int]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}
