"""Choosing among tiles by timing them on this GPU, once, without changing a bit of any result."""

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

from tokenspool.worker.kernels.cuda.attention import STAGES, attend
from tokenspool.worker.kernels.cuda.matmul import Tile, matmul, tiles_for
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import Attention, Weight
from tokenspool.worker.kernels.paging import pages_for
from tokenspool.worker.kernels.quantised import kind_of
from tokenspool.worker.kernels.synthetic import batch_of
from tokenspool.worker.kernels.user_cache import cache_folder

log = logging.getLogger(__name__)

VERSION = 1  # Of the file, which is {key: the index of the option that won}. It is in the name.
DECODING_CONTEXTS, PREFILLED_CONTEXTS, CONTEXT = 64, 4, 1024  # What attention is timed on.
Option = TypeVar("Option")


def milliseconds(launch: Callable[[], object]) -> float:
    """Time a launch with a cold L2 cache, as in a step, where each weight is read once."""
    return float(triton.testing.do_bench(launch, warmup=1, rep=5, return_mode="median"))


class Tuner:
    def __init__(
        self, card: str, measure: Callable[[Callable[[], object]], float] = milliseconds
    ) -> None:
        # Another compiler, or other kernels or options, could make another choice, or a wrong one.
        name = hashlib.sha256(f"{card} {triton.__version__}".encode())
        for source in sorted(Path(__file__).parent.glob("*.py")):
            name.update(source.read_bytes())
        self.path = cache_folder() / f"tiles-{VERSION}-{name.hexdigest()[:24]}.json"
        self._card, self._measure, self._changed = card, measure, False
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
            if not self._changed:
                log.info("tuning the kernels for %s; later starts will not have to", self._card)
            expected, times = result(options[0]), {}
            for index, option in enumerate(options):
                try:
                    if torch.equal(result(option), expected):
                        times[index] = self._measure(partial(launch, option))
                except triton.OutOfResources:  # It needs more shared memory than this card has.
                    continue
            self._choices[key], self._changed = min(times, key=times.__getitem__, default=0), True
        return options[self._choices[key]]

    def save(self) -> None:
        """Workers that start together may overwrite each other, which costs one more tuning."""
        if not self._changed:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(f".{os.urandom(4).hex()}")
            draft.write_text(json.dumps(self._read() | self._choices))
            draft.replace(self.path)
        except OSError as error:
            log.warning("Every start will tune the kernels again: %s", error)

    def _read(self) -> dict[str, int]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}


def best_tile(
    tuner: Tuner, kernels: Kernels, weight: Weight, rows: int, out_dtype: torch.dtype
) -> Tile:
    """Time a matmul's tiles. The inputs are random, so that another order of sums shows."""
    outputs, inputs = weight.matrix.shape
    x = torch.randn(rows, inputs, dtype=kernels.dtype, device=kernels.device)

    def run(tile: Tile, dtype: torch.dtype) -> Tensor:
        out = x.new_empty(rows, outputs, dtype=dtype)
        matmul(x, weight, out, tile)
        return out

    bias = " and a bias" if weight.bias is not None else ""
    kind = f" in {kind_of(weight.matrix)}" if kind_of(weight.matrix) else ""
    return tuner.choose(
        f"{rows} by {inputs} by {outputs}{kind}{bias}, from {x.dtype} to {out_dtype}",
        tiles_for(rows, x.itemsize),
        result=lambda tile: run(tile, torch.float32),  # Rounding to 16 bits would hide most.
        launch=lambda tile: run(tile, out_dtype),
    )


def best_stages(
    tuner: Tuner,
    kernels: Kernels,
    attention: Attention,
    decoding: bool,
    exact: bool,
    processors: int,
) -> int:
    count, pages = DECODING_CONTEXTS if decoding else PREFILLED_CONTEXTS, pages_for(CONTEXT)
    spans = [range(CONTEXT - 1 if decoding else 0, CONTEXT)] * count
    held = torch.arange(count * pages).view(count, pages).tolist()
    batch = batch_of(kernels, [attention], spans, held)
    cache = kernels.new_cache(attention, count * pages)
    qkv = cache.keys.new_empty(len(batch.tokens), attention.qkv_size)
    for each in qkv, *cache:
        each.normal_()

    def run(stages: int) -> Tensor:
        out = qkv.new_empty(len(qkv), attention.heads * attention.head_size)
        attend(qkv, attention, cache, batch, out, exact, processors, stages)
        return out

    key = f"{attention} in {kernels.dtype}, {decoding=}, {exact=}"
    return tuner.choose(key, STAGES, result=run, launch=run)
