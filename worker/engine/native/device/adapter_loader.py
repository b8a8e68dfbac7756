"""Reading adapters into their slots, in a thread beside the steps. Each rank does its own."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.worker.engine.interface import Fault
from tokenspool.worker.kernels.lora import Factors
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.files.lora import LoraFiles


class AdapterLoader:
    def __init__(self, adapters: Adapters) -> None:
        self._adapters, self._thread = adapters, ThreadPoolExecutor(1, "adapter")
        self._reading: dict[int, Future[dict[int, Factors]]] = {}

    def begin(self, slot: int, folder: Path) -> None:
        self._reading[slot] = self._thread.submit(self._read, folder)

    def has_read(self, slot: int) -> bool:
        return self._reading[slot].done()

    def finish(self, slot: int) -> tuple[int, Fault | None]:
        """Returns the bytes that the adapter takes, or why its jobs fail."""
        try:
            factors = self._reading.pop(slot).result()
        except (torch.OutOfMemoryError, MemoryError):
            return 0, Fault("out_of_memory", "the device has no memory left for it")
        except Exception as error:  # Its settings may hold anything.
            named = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
            return 0, Fault("invalid_job", named + first_line(error))
        self._adapters.table.put(slot, factors)
        return sum(each.a.nbytes + each.b.nbytes for each in factors.values()), None

    def unload(self, slot: int) -> None:
        self._adapters.table.put(slot, {})

    @torch.inference_mode()
    def _read(self, folder: Path) -> dict[int, Factors]:
        files = LoraFiles(folder)
        self._adapters.refuse_replacements(files)
        return self._adapters.pack(files)
