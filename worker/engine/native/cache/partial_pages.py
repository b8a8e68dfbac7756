"""Pages whose first tokens a new sequence can copy, where its cached prefix ends inside a page.

Sharing whole pages leaves up to 15 tokens of a prefix to each job. After a long few-shot prompt,
that can be a sixth of its work.
"""

from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.tokens import shared_length

# A copy of every layer's page costs about as much as computing a few tokens beside others.
FEWEST_TOKENS = 4

Opening = tuple[object, ...]  # The hash of all that comes before a page, and its first tokens.


class PartialPages:
    """Of the pages with one opening, only the latest is kept, so a search is one look-up."""

    def __init__(self) -> None:
        self._by_opening: dict[Opening, tuple[int, list[object]]] = {}  # A page, and its tokens.
        self._opening_of: dict[int, Opening] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._opening_of

    def add(self, sequence: Sequence, first: int) -> None:
        """Offer what is computed of the sequence's pages, from its page `first` on."""
        end = min(sequence.computed, len(sequence.tokens))
        hashes = sequence.hashes(end // PAGE_TOKENS)
        starts = range(first * PAGE_TOKENS, end - FEWEST_TOKENS + 1, PAGE_TOKENS)
        for index, start in enumerate(starts, first):
            tokens = sequence.contents(start, min(start + PAGE_TOKENS, end))
            opening, page = (hashes[index], *tokens[:FEWEST_TOKENS]), sequence.pages[index]
            if opening in self._by_opening:
                self.remove(self._by_opening[opening][0])
            self._by_opening[opening], self._opening_of[page] = (page, tokens), opening

    def remove(self, page: int) -> None:
        if page in self._opening_of:
            del self._by_opening[self._opening_of.pop(page)]

    def find(self, sequence: Sequence, index: int) -> tuple[int | None, int]:
        """A page that begins as the sequence's page `index` does, and for how many tokens."""
        start = index * PAGE_TOKENS
        wanted = sequence.contents(start, min(start + PAGE_TOKENS, sequence.first_logit_row))
        if found := self._by_opening.get((sequence.hashes(index)[index], *wanted[:FEWEST_TOKENS])):
            return found[0], shared_length(wanted, found[1])
        return None, 0
