"""Sequences that wait for their adapter to be loaded, or for their images to be embedded.

Both happen beside the batch, so the others go on meanwhile.
"""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.worker.engine.interface import Fault
from tokenspool.worker.engine.native.adapters.pool import AdapterPool, Resident
from tokenspool.worker.engine.native.priorities import priority_of
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.engine.native.step import Floats

if TYPE_CHECKING:
    from tokenspool.worker.engine.native.images.encoder import ImageEncoder


@dataclass(slots=True)
class Awaited:
    adapter: Resident | None = None
    images: list[Future[Floats]] = field(default_factory=list)  # The first so many.


class Staging:
    def __init__(self, adapters: AdapterPool | None, encoder: "ImageEncoder | None") -> None:
        self.waiting: dict[Sequence, Awaited] = {}
        self._adapters, self._encoder = adapters, encoder

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = Awaited()

    def release(self, sequence: Sequence) -> None:
        """It has ended, here or later."""
        self.waiting.pop(sequence, None)
        if self._adapters:
            self._adapters.release(sequence)

    def take_ready(self) -> list[tuple[Sequence, Fault | None]]:
        """Those that can run now, and those that never will."""
        if self._adapters:
            self._adapters.poll()
        ready, crowded = [], False
        for sequence in sorted(self.waiting, key=priority_of, reverse=True):
            awaited = self.waiting[sequence]
            if sequence.request.adapter and not awaited.adapter:
                # If later jobs kept their loaded adapters in use, there would never be room.
                crowded = crowded or not self._ask_for_adapter(sequence, awaited)
                if not awaited.adapter:
                    continue
            if awaited.adapter and awaited.adapter.loading:
                continue
            fault = _fault_of_adapter(sequence, awaited.adapter)
            if fault or self._has_images(sequence, awaited):
                del self.waiting[sequence]
                ready.append((sequence, fault or _fill_in(sequence, awaited)))
        return ready

    def _ask_for_adapter(self, sequence: Sequence, awaited: Awaited) -> bool:
        """False if there is no room for it."""
        pool, adapter = self._adapters, sequence.request.adapter
        assert pool
        assert adapter
        if not (resident := pool.of(adapter)) and pool.busy:
            return True
        if resident := resident or pool.load(adapter):
            resident.users.add(sequence)
            awaited.adapter, sequence.adapter_slot = resident, resident.slot
        return bool(resident)

    def _has_images(self, sequence: Sequence, awaited: Awaited) -> bool:
        request = sequence.request
        for image in request.images[len(awaited.images) :]:
            assert self._encoder
            if not (future := self._encoder.embed(image, request.adapter, request.scope)):
                return False
            awaited.images.append(future)
        return all(each.done() for each in awaited.images)


def _fault_of_adapter(sequence: Sequence, resident: Resident | None) -> Fault | None:
    if not (resident and resident.fault and (adapter := sequence.request.adapter)):
        return None
    code, cause = resident.fault
    return Fault(code, f"the adapter {adapter.name!r} cannot be loaded: {cause}")


def _fill_in(sequence: Sequence, awaited: Awaited) -> Fault | None:
    try:
        if sequence.layout:
            sequence.layout.embeddings = [each.result() for each in awaited.images]
    except (torch.OutOfMemoryError, MemoryError):
        return Fault("out_of_memory", "the vision tower ran out of memory; send a smaller image")
    except SetupError as error:
        return Fault("invalid_job", f"the adapter does not fit the vision tower: {error}")
    except Exception as error:  # transformers' own code may raise anything.
        return Fault(
            "engine_failed", f"embedding an image: {type(error).__name__}: {first_line(error)}"
        )
    return None
