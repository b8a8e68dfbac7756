"""Lists and sets of token ids, as the text layer, the engines and the kernels all hold them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

# A set of token ids. It allows token i if bit i % 32 of its word i // 32 is set.
Mask = npt.NDArray[np.int32]


class Text(NamedTuple):
    """One input of an embedding model or a reranker, with its special tokens."""

    ids: Sequence[int]
    types: Sequence[int] = ()  # For a model that tells a pair's halves apart: each token's half.
    unpooled: int = 0  # So many first tokens are a prompt, which pooling leaves out.
    pair: Sequence[str] = ()  # A query and a document, for a server that takes no types.


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def ids_in(mask: Mask) -> npt.NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def without(mask: Mask, tokens: Iterable[int]) -> Mask:
    rest = mask.copy()
    words = rest.view(np.uint32)
    for token in tokens:
        words[token // 32] &= 0xFFFFFFFF ^ 1 << token % 32
    return rest


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
