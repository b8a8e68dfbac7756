"""Sequences that wait for their adapter to be loaded. The others go on meanwhile."""

from tokenspool.worker.engine.interface import Adapter, Fault
from tokenspool.worker.engine.native.adapters.pool import AdapterPool, Resident
from tokenspool.worker.engine.native.priorities import priority_of
from tokenspool.worker.engine.native.sequence import Sequence


class Staging:
    def __init__(self, pool: AdapterPool) -> None:
        self.waiting: dict[Sequence, Resident | None] = {}
        self._pool = pool

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def release(self, sequence: Sequence) -> None:
        """It has ended, here or later."""
        self.waiting.pop(sequence, None)
        self._pool.release(sequence)

    def take_ready(self) -> list[tuple[Sequence, Fault | None]]:
        """Those that can run now, and those that never will."""
        self._pool.poll()
        ready, crowded = [], False
        for sequence in sorted(self.waiting, key=priority_of, reverse=True):
            adapter = sequence.request.adapter
            assert adapter
            if not (fault := self._pool.refusal_of(adapter)):
                # If later jobs kept their loaded adapters in use, there would never be room.
                crowded = crowded or not (
                    self.waiting[sequence] or self._ask_for(sequence, adapter)
                )
                if not (resident := self.waiting[sequence]) or resident.loading:
                    continue
                fault = resident.fault
            if fault:
                cause = f"the adapter {adapter.name!r} cannot be loaded: {fault.message}"
                fault = Fault(fault.code, cause)
            del self.waiting[sequence]
            ready.append((sequence, fault))
        return ready

    def _ask_for(self, sequence: Sequence, adapter: Adapter) -> bool:
        """False if there is no room for it."""
        if not (resident := self._pool.of(adapter)) and self._pool.busy:
            return True
        if resident := resident or self._pool.load(adapter):
            resident.users.add(sequence)
            self.waiting[sequence], sequence.adapter_slot = resident, resident.slot
        return bool(resident)
