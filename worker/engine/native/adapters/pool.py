"""Which adapter has which slot on the device. The longest unused ones make room for new ones."""

from collections import OrderedDict
from dataclasses import dataclass, field

from tokenspool.worker.engine.interface import Adapter, Fault
from tokenspool.worker.engine.native.device.runner import Runner
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.kernels.slots import BASE_SLOT

SLOTS = 256  # The most adapters that running jobs can have between them.
MOST_UNUSED = 16  # That stay loaded for later jobs.
LOADS_AT_ONCE = 4


@dataclass(slots=True, eq=False)
class Resident:
    adapter: Adapter
    slot: int
    size: int  # In bytes. Until it has been loaded, that of its files.
    loading: bool = True
    fault: Fault | None = None
    users: set[Sequence] = field(default_factory=set)


class AdapterPool:
    def __init__(self, runner: Runner, room: int) -> None:
        self._runner, self._room = runner, room
        self._free = [*range(BASE_SLOT + SLOTS, BASE_SLOT, -1)]
        self._residents = OrderedDict[str, Resident]()  # By fingerprint, the longest unused first.
        self._loading: list[Resident] = []

    @property
    def busy(self) -> bool:
        return len(self._loading) >= LOADS_AT_ONCE

    def of(self, adapter: Adapter) -> Resident | None:
        return self._residents.get(adapter.fingerprint)

    def refusal_of(self, adapter: Adapter) -> Fault | None:
        """One whose files are too large is not even read, so that it displaces no other."""
        assert adapter.files
        return self._fault_of_size(adapter.files.size)

    def _fault_of_size(self, size: int) -> Fault | None:
        if size <= self._room:
            return None
        sizes = f"it takes {size:,} bytes, and --lora-memory allows {self._room:,}"
        return Fault("out_of_memory", sizes)

    def load(self, adapter: Adapter) -> Resident | None:
        """Begin to, beside the batch. None if running jobs leave no room for it."""
        assert adapter.files
        if not self._make_room(adapter.files.size):
            return None
        resident = Resident(adapter, self._free.pop(), adapter.files.size)
        self._residents[adapter.fingerprint] = resident
        self._loading.append(resident)
        self._runner.begin_loading(resident.slot, adapter.files.folder)
        return resident

    def poll(self) -> None:
        """Put the adapters that have been read in their slots."""
        for resident in [each for each in self._loading if self._runner.has_read(each.slot)]:
            self._loading.remove(resident)
            size, fault = self._runner.finish_loading(resident.slot)
            resident.size, resident.loading = size, False
            resident.fault = fault or self._fault_of_size(size)
            self._trim()

    def release(self, sequence: Sequence) -> None:
        if (adapter := sequence.request.adapter) and (resident := self.of(adapter)):
            resident.users.discard(sequence)
            self._residents.move_to_end(adapter.fingerprint)
            if not resident.users:
                self._trim()

    def _unused(self) -> list[Resident]:
        return [each for each in self._residents.values() if not (each.users or each.loading)]

    def _trim(self) -> None:
        """One that has failed goes at once, so that the next job tries again."""
        unused = self._unused()
        for resident in {*unused[:-MOST_UNUSED], *(each for each in unused if each.fault)}:
            self._unload(resident)
        self._make_room(0)

    def _make_room(self, size: int) -> bool:
        unused = self._unused()
        excess = size + sum(each.size for each in self._residents.values()) - self._room
        others = len(self._residents) - len(unused)
        if others == SLOTS or excess > sum(each.size for each in unused):
            return False
        for resident in unused:
            if excess <= 0 and self._free:
                break
            excess -= resident.size
            self._unload(resident)
        return True

    def _unload(self, resident: Resident) -> None:
        del self._residents[resident.adapter.fingerprint]
        self._runner.unload(resident.slot)
        self._free.append(resident.slot)
