"""The tokens of a prompt with each of its candidates, without tokenizing the prompt each time.

A candidate can change how the prompt's last few characters are split, but nothing further back.
So only the prompt's tail is tokenized with each, and the result is joined to the prompt's tokens.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenspool.worker.tokens import shared_length

SHORTEST_TAIL = 32  # In characters.
# Before the join, both splits must agree on this many different tokens. A run of one character,
# such as a thousand spaces, is split according to its whole length, and has fewer.
AGREEING_TOKENS = 4
CHARACTERS_AT_ONCE = 32 * 1024  # A cancel takes effect between two such batches.

Tokenize = Callable[[list[str]], list[list[int]]]


class Continuation(NamedTuple):
    """The tokens of prompt + candidate: the prompt's first `kept`, and then `ids`."""

    kept: int
    ids: list[int]


def continuations(
    text: str, ids: list[int], candidates: list[str], tokenize: Tokenize
) -> list[Continuation]:
    """`ids` are the tokens of `text`. The tail grows until it is enough, at most to all of it."""
    found: dict[str, Continuation] = {}
    length = SHORTEST_TAIL
    while missing := [each for each in dict.fromkeys(candidates) if each not in found]:
        tail, whole = text[-length:], length >= len(text)
        [tail_ids] = [ids] if whole else tokenize([tail])
        # The tail was cut anywhere, so only from some token on is it split as the prompt is.
        in_step_from = len(tail_ids) - shared_length(ids[::-1], tail_ids[::-1])
        if whole or len(set(tail_ids[in_step_from:])) >= AGREEING_TOKENS:
            for candidate, joined in zip(missing, _after(tail, missing, tokenize), strict=True):
                same = shared_length(tail_ids, joined)
                if whole or len(set(tail_ids[in_step_from:same])) >= AGREEING_TOKENS:
                    found[candidate] = Continuation(len(ids) - len(tail_ids) + same, joined[same:])
        length *= 4
    return [found[each] for each in candidates]


def _after(tail: str, candidates: list[str], tokenize: Tokenize) -> Iterator[list[int]]:
    batch = max(CHARACTERS_AT_ONCE // (len(tail) + max(map(len, candidates))), 1)
    for start in range(0, len(candidates), batch):
        yield from tokenize([tail + each for each in candidates[start : start + batch]])
