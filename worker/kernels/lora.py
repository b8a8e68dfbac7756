"""LoRA adapters as the kernels take them: unmerged, and a different one for each row if need be.

An adapter adds `x @ A.T @ B.T` to a projection's outputs, where A and B are thin matrices. The
kernels find those by their addresses in a table. So adapters of any ranks share a step, and a
captured step goes on working as adapters come and go.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

RANK_STEP = 16  # Ranks are padded with zeros to a multiple of this.


class Factors(NamedTuple):
    """One adapter's matrices for one projection, as a back end has packed them.

    Those of experts have one more axis, in front.
    """

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], with the adapter's scale in it
    rank: int


class AdapterTable:
    """A row for each adapter that is loaded, and a column for each of a model's projections."""

    def __init__(self, slots: int, most_rank: int) -> None:
        self.slots, self.most_rank = slots, padded_rank(most_rank)
        self.factors: dict[int, Mapping[int, Factors]] = {}  # By slot, and then by column.

    def allocate(self, columns: int, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype  # Of the factors.
        # The address of A, that of B, and the rank, which is 0 where there is nothing to add.
        self.entries = torch.zeros(self.slots, columns, 3, dtype=torch.int64, device=device)

    def like(self, slots: int, dtype: torch.dtype) -> "AdapterTable":
        """An empty table with the same columns."""
        table = AdapterTable(slots, self.most_rank)
        table.allocate(self.entries.shape[1], dtype, self.entries.device)
        return table

    @torch.inference_mode()
    def put(self, slot: int, factors: Mapping[int, Factors]) -> None:
        """No step that is still to be launched may use what the slot held."""
        row = np.zeros(self.entries.shape[1:], np.int64)
        for column, (a, b, rank) in factors.items():
            row[column] = a.data_ptr(), b.data_ptr(), rank
        self.entries[slot].copy_(torch.from_numpy(row), non_blocking=True)
        self.factors[slot] = factors


@dataclass(frozen=True, slots=True)
class Lora:
    """Where the adapters of one matmul are. It may join several projections, as q, k and v."""

    table: AdapterTable
    first_column: int
    edges: tuple[int, ...]  # [projections + 1] each one's first output, and the end of the last
    device_edges: Tensor  # The same, in int32.

    @property
    def projections(self) -> int:
        return len(self.edges) - 1

    @property
    def entries(self) -> Tensor:
        """[slots, projections, 3]"""
        return self.table.entries[:, self.first_column : self.first_column + self.projections]


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_STEP


def padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, up to these multiples of rows and of columns."""
    right, below = -matrix.shape[-1] % columns, -matrix.shape[-2] % rows
    return functional.pad(matrix, [0, right, 0, below]) if right or below else matrix
