"""Getting embeddings for the sequences that the scheduler has set aside for lack of them.

They take far more memory than an image's file. So they are made only for a sequence that has room
to run, only past its cached prefix, and are dropped once a step has used them.
"""

from concurrent.futures import Future
from typing import TYPE_CHECKING

import torch

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.worker.engine.interface import Fault
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.priorities import priority_of
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Floats

if TYPE_CHECKING:
    from tokenspool.worker.engine.native.images.encoder import ImageEncoder

Futures = dict[int, Future[Floats]]  # By the image's place among those of its sequence.


class ImageSupply:
    def __init__(self, core: EngineCore, encoder: "ImageEncoder") -> None:
        self._core, self._encoder = core, encoder
        self._begun: dict[Sequence, Futures] = {}

    def poll(self) -> None:
        scheduler = self._core.scheduler
        self._begun = {each: self._begun.get(each, {}) for each in scheduler.lacking_images}
        for sequence in sorted(self._begun, key=priority_of, reverse=True):
            if self._has_all(sequence, scheduler.lacking_images[sequence]):
                if fault := _fill_in(sequence, self._begun.pop(sequence)):
                    self._core.finish(sequence, fault)
                else:
                    scheduler.take_back(sequence)

    def _has_all(self, sequence: Sequence, lacking: list[int]) -> bool:
        request, futures = sequence.request, self._begun[sequence]
        for at in lacking[len(futures) :]:
            future = self._encoder.embed(request.images[at], request.adapter, request.scope)
            if not future:
                return False
            futures[at] = future
        return all(each.done() for each in futures.values())


def _fill_in(sequence: Sequence, futures: Futures) -> Fault | None:
    assert sequence.layout
    try:
        sequence.layout.embeddings |= {at: each.result() for at, each in futures.items()}
    except (torch.OutOfMemoryError, MemoryError):
        return Fault("out_of_memory", "the vision tower ran out of memory; send a smaller image")
    except SetupError as error:
        return Fault("invalid_job", f"the adapter does not fit the vision tower: {error}")
    except Exception as error:  # transformers' own code may raise anything.
        cause = f"{type(error).__name__}: {first_line(error)}"
        return Fault("engine_failed", f"embedding an image: {cause}")
    return None
