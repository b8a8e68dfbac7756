"""Index arithmetic for runs of different lengths that lie end to end in one array."""

from typing import Any

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int32]  # As kernels read them.
Integers = npt.NDArray[np.signedinteger[Any]]


def first_of_each(lengths: Integers) -> Integers:
    """[2, 1, 3] gives [0, 2, 3]."""
    ends: Integers = lengths.cumsum()
    return ends - lengths


def places_within(lengths: Integers) -> Integers:
    """[2, 1, 3] gives [0, 1, 0, 0, 1, 2]."""
    firsts = np.repeat(first_of_each(lengths), lengths)
    return np.arange(len(firsts)) - firsts
