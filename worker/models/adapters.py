"""A native model's places for adapters, and how an adapter's matrices find theirs."""

from itertools import accumulate

import torch
from torch import Tensor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.lora import AdapterTable, Factors, Lora
from tokenspool.worker.models.files.checkpoint import Checkpoint
from tokenspool.worker.models.files.lora import LoraFiles, Replaced
from tokenspool.worker.models.linear import Projection
from tokenspool.worker.models.tensors import Tensors

MAX_RANK = 512  # Of an adapter that is loaded while the worker serves.


class Adapters:
    def __init__(
        self, base: Checkpoint, kernels: Kernels, slots: int, most_rank: int = MAX_RANK
    ) -> None:
        self._base = base
        self.table, self._kernels = AdapterTable(slots, most_rank), kernels
        # For each column of the table: its projection, and the rows of that which this rank has.
        self._columns: list[tuple[Projection, Tensor]] = []

    def place(self, runs: list[tuple[Projection, Tensor]]) -> Lora:
        """Make room for the adapters of one matmul, given `Linear.runs`."""
        first = len(self._columns)
        self._columns += runs
        edges = (0, *accumulate(len(rows) for _, rows in runs))
        on_device = torch.tensor(edges, dtype=torch.int32, device=self._kernels.device)
        return Lora(self.table, first, edges, on_device)

    def finish(self) -> None:
        """Every matmul has its place."""
        self.table.allocate(len(self._columns), self._kernels.dtype, self._kernels.device)

    def refuse_replacements(self, files: LoraFiles) -> None:
        """All jobs share the base's own tensors, so an adapter beside others cannot replace any."""
        if not files.replacements:
            return
        stored = Tensors(self._base.shards, torch.device("cpu"))
        if name := Replaced(stored, files, self._base.tied).first_difference():
            way_out = "give such an adapter a worker of its own, as --model"
            raise SetupError(f"it replaces the whole of {name}; {way_out}")

    def pack(self, files: LoraFiles) -> dict[int, Factors]:
        """For `table.put`. Any thread may call this. Raises SetupError if it does not fit."""
        packed, unused = {}, files.of_decoder()
        for column, (projection, rows) in enumerate(self._columns):
            if found := files.factors_for(projection):
                a, b, names = found
                if (rank := b.shape[-1]) > self.table.most_rank:
                    limit = self.table.most_rank
                    raise SetupError(f"{projection.name} has rank {rank}; the most is {limit}")
                packed[column] = self._kernels.pack_factors(a, b.index_select(-2, rows))
                unused -= names
        # Older versions of transformers built some layers that never ran, and PEFT adapted those
        # too.
        if unused := {each for each in unused if files.is_trained(each)}:
            raise SetupError(f"the adapter changes {min(unused)}, which its base does not have")
        return self._kernels.gather_factors(packed)
