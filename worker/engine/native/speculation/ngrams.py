"""What came next when a sequence's last few tokens were seen before.

Tokens are kept as a string, with a character for each id, since Python searches and hashes a
string many times faster than a list.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

LENGTHS = (1, 2, 3, 5, 8)  # Of the n-grams that are looked up.
# Two tables of this many take about 25 MB, and remember the last 13,000 generated tokens or more.
NGRAMS_PER_TABLE = 2**16
MOST_VOTES = 3


class Match(NamedTuple):
    token: int  # What came next.
    length: int  # How many tokens before it were the same.
    votes: int  # How often it came next, less how often another did. 0 in a sequence's own context.


def as_string(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def as_prefix(salt: str) -> str:
    """Short, since every n-gram holds it, and longer than an n-gram, so that none looks like it."""
    return salt and hashlib.sha256(salt.encode()).hexdigest()[:32]


def match_in_context(context: str) -> Match | None:
    """The latest of the longest matches. The searches together read the context once."""
    match, end = None, len(context) - 1
    for length in LENGTHS:
        if (start := context.rfind(context[-length:], 0, end)) < 0:
            break
        end = start + length
        match = Match(ord(context[end]), length, 0)
    return match


class RecentOutputs:
    """The token that has mostly followed each n-gram, in what any sequence generated lately.

    Sequences with different salts learn nothing from each other, or the speed of one's answer
    could tell what another's said.
    """

    def __init__(self) -> None:
        # When the newer table is full, it replaces the older. That is the bound on memory.
        self._newer: dict[str, tuple[int, int]] = {}  # A token and its votes.
        self._older: dict[str, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._newer) + len(self._older)

    def add(self, context: str, first: int, salt: str = "") -> None:
        """Note the tokens of `context` from position `first` on."""
        for position in range(first, len(context)):
            if len(self._newer) > NGRAMS_PER_TABLE - len(LENGTHS):
                self._newer, self._older = {}, self._newer
            token = ord(context[position])
            for length in LENGTHS:
                ngram = salt + context[max(position - length, 0) : position]
                leader, votes = self._get(ngram) or (token, 0)
                votes = min(votes + 1, MOST_VOTES) if leader == token else votes - 1
                self._newer[ngram] = (leader, votes) if votes else (token, 1)

    def match(self, context: str, salt: str = "") -> Match | None:
        for length in reversed(LENGTHS):
            if found := self._get(salt + context[-length:]):
                return Match(found[0], length, found[1])
        return None

    def _get(self, ngram: str) -> tuple[int, int] | None:
        return self._newer.get(ngram) or self._older.get(ngram)
