"""What every check needs: random inputs, and a verdict on the results."""

import math

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import KernelError, Kernels
from tokenspool.worker.kernels.reference.backend import ReferenceKernels

# Of a row's error over its norm: several roundings to the type, and far under any real fault.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE[torch.int8] = 6e-2  # For a matmul that quantises its inputs.


def worst_error(actual: Tensor, expected: Tensor, typical: Tensor | None = None) -> float:
    """The largest error of a row, over its norm. NaN if any number is not finite.

    A sum can come out near 0 by chance, and its rounding would then look like a fault. So no norm
    counts as less than the root mean square of those of all rows, or of the `typical` ones.
    """
    norms = expected.norm(dim=1, dtype=torch.float32)
    every = norms if typical is None else typical.norm(dim=1, dtype=torch.float32)
    floor = every.square().mean().sqrt().clamp(min=1e-30)
    errors = (actual - expected).norm(dim=1, dtype=torch.float32) / norms.maximum(floor)
    return float(errors.max().nan_to_num(math.nan, math.nan))


class Comparison:
    """A check raises KernelError on a mismatch. With `exact`, rows must keep their bits too."""

    def __init__(self, kernels: Kernels, exact: bool = False) -> None:
        self._kernels, self._exact, self._device = kernels, exact, kernels.device
        self._reference = ReferenceKernels(kernels.device, torch.float32)

    def _random(self, *shape: int, scale: float = 1) -> Tensor:
        """Float32 numbers that the back end's type holds exactly."""
        numbers = torch.randn(shape, device=self._device) * scale
        return numbers.to(self._kernels.dtype).float()

    def _blank(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.full((rows, columns), math.nan, dtype=dtype, device=self._device)

    def _close(self, what: str, *pair: Tensor, dtype: torch.dtype | None = None) -> None:
        """If the first of the pair has more rows, they repeat the second's, round and round."""
        actual, expected = pair
        for rows in actual.split(len(expected)):
            error = worst_error(rows, expected[: len(rows)], expected)
            if not error < TOLERANCE[dtype or self._kernels.dtype]:
                finding = "is not finite" if math.isnan(error) else f"is off by {error:.2%}"
                raise KernelError(f"{what} {finding}")

    def _same_bits(self, what: str, actual: Tensor, first: Tensor) -> None:
        """Here too, more rows repeat those of `first`."""
        repeats = actual.split(len(first))
        if self._exact and not all(torch.equal(rows, first[: len(rows)]) for rows in repeats):
            raise KernelError(f"{what} gives a row other bits in another batch, despite --exact")
