"""Pages whose first tokens a new sequence can copy, where its cached prefix ends inside a page.

Sharing whole pages leaves up to 15 tokens of a prefix to each job. After a long few-shot prompt,
that can be a sixth of its work.
"""

from tokenspool.worker.engine.sequence import Sequence, shared_length
from tokenspool.worker.kernels.paging import PAGE_TOKENS

Opening = tuple[bytes, int]  # The hash of all that comes before a page, and its first token.


class Lenders:
    """Of the pages with one opening, only the latest is kept, so a search is one look-up."""

    def __init__(self) -> None:
        self._by_opening: dict[Opening, tuple[int, list[int]]] = {}  # A page, and its tokens.
        self._opening_of: dict[int, Opening] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._opening_of

    def add(self, sequence: Sequence, index: int) -> None:
        """Offer what is computed of the sequence's page `index`."""
        if tokens := _page_tokens(sequence, index, sequence.computed):
            opening, page = (sequence.hash_of(index - 1), tokens[0]), sequence.pages[index]
            if opening in self._by_opening:
                self.remove(self._by_opening[opening][0])
            self._by_opening[opening], self._opening_of[page] = (page, tokens), opening

    def remove(self, page: int) -> None:
        if page in self._opening_of:
            del self._by_opening[self._opening_of.pop(page)]

    def find(self, sequence: Sequence, index: int) -> tuple[int | None, int]:
        """A page that begins as the sequence's page `index` does, and for how many tokens."""
        wanted = _page_tokens(sequence, index, sequence.first_logit_row)
        if not wanted:
            return None, 0
        page, tokens = self._by_opening.get((sequence.hash_of(index - 1), wanted[0]), (None, []))
        return page, shared_length(wanted, tokens)


def _page_tokens(sequence: Sequence, index: int, end: int) -> list[int]:
    return sequence.tokens[index * PAGE_TOKENS : min((index + 1) * PAGE_TOKENS, end)]
