"""A matrix on its way from a checkpoint to the kernels, with where each of its outputs came from.

Projections are joined, reordered and shared out among ranks before they are packed. An adapter
names them as they were, so its rows have to be able to go the same way later.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tokenspool.worker.kernels.quantised import Matrix, joined, rearranged


class Projection(NamedTuple):
    """A linear layer as transformers has it."""

    name: str  # Of its module, or for experts of their stacked parameter.
    outputs: int
    inputs: int
    experts: int = 0


@dataclass(frozen=True, slots=True)
class Linear:
    matrix: Matrix  # [outputs, inputs], or for experts [experts, outputs, inputs]
    bias: Tensor | None
    projections: tuple[Projection, ...]
    origins: Tensor  # [outputs] each one's place among the projections' outputs, end to end

    @staticmethod
    def of(name: str, matrix: Matrix, bias: Tensor | None = None) -> "Linear":
        *experts, outputs, inputs = matrix.shape
        projection = Projection(name, outputs, inputs, *experts)
        return Linear(matrix, bias, (projection,), torch.arange(outputs))

    @staticmethod
    def joining(parts: Sequence["Linear"]) -> "Linear":
        """Projections of the same input, as one matrix."""
        sizes = (sum(each.outputs for each in part.projections) for part in parts)
        firsts = accumulate(sizes, initial=0)
        biases = [part.bias for part in parts if part.bias is not None]
        return Linear(
            joined([part.matrix for part in parts]),
            torch.cat(biases) if biases else None,
            tuple(each for part in parts for each in part.projections),
            torch.cat([part.origins + first for part, first in zip(parts, firsts, strict=False)]),
        )

    @property
    def outputs(self) -> int:
        return len(self.origins)

    def select(self, outputs: Tensor) -> "Linear":
        """Only these outputs, in this order."""

        def along(axis: int, tensor: Tensor) -> Tensor:
            return tensor.index_select(axis, outputs.to(tensor.device))

        matrix = rearranged(self.matrix, lambda each: along(-2, each))
        bias = None if self.bias is None else along(-1, self.bias)
        return Linear(matrix, bias, self.projections, self.origins[outputs])

    def runs(self) -> list[tuple[Projection, Tensor]]:
        """Its outputs as runs from one projection each, with their rows in that projection."""
        ends = torch.tensor([*accumulate(each.outputs for each in self.projections)])
        which, lengths = torch.bucketize(self.origins, ends, right=True).unique_consecutive(
            return_counts=True
        )
        runs = zip(which.tolist(), self.origins.split(lengths.tolist()), strict=True)
        return [
            (self.projections[at], rows - (ends[at] - self.projections[at].outputs))
            for at, rows in runs
        ]
