"""The pages of the KV cache: who holds each, and which prefix it can serve again."""

from array import array
from collections import OrderedDict

from tokenspool.worker.engine.lenders import Lenders
from tokenspool.worker.engine.sequence import Sequence, Span
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for

# Padding rows write here, so it is never handed out.
SCRATCH_PAGE = 0


class PagePool:
    """A page is shared only once it is full, so no holder ever writes to a shared page."""

    def __init__(self, pages: int, lending: bool = False) -> None:
        """With `lending`, the end of a prefix that fills no page is copied, and not computed."""
        self.size = pages
        self._lending, self._lenders = lending, Lenders()
        self._holders = [0] * (pages + 1)
        # In the order of reuse: pages that serve no prefix, then the longest unused.
        self._free = OrderedDict.fromkeys(range(SCRATCH_PAGE + 1, pages + 1))
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence pages for all its tokens, starting with its cached prefix."""
        cached = []
        for index in range(sequence.first_logit_row // PAGE_TOKENS):
            page = self._page_of.get(sequence.hash_of(index))
            if page is None:
                break
            cached.append(page)
        held_by_others = sum(self._holders[page] > 0 for page in cached)
        if pages_for(sequence.length) - held_by_others > self.free:
            return False
        for page in cached:
            self._free.pop(page, None)
            self._holders[page] += 1
        sequence.pages.extend(cached)
        sequence.shared = len(cached)
        sequence.lender, lent = self._lenders.find(sequence, len(cached))
        sequence.computed = len(cached) * PAGE_TOKENS + lent
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        while len(sequence.pages) < pages_for(sequence.length):
            if not self._free:
                return False
            page, _ = self._free.popitem(last=False)
            self._forget(page)
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def share(self, sequence: Sequence, end: int) -> None:
        """Offer the pages that are full once the coming step has computed up to `end`.

        Every layer stores a whole step's K and V before it attends. So a sequence that joins
        the same step can already use them, and jobs that arrive together compute a prefix once.
        """
        full = min(end, len(sequence.tokens)) // PAGE_TOKENS
        for index in range(sequence.shared, full):
            digest, page = sequence.hash_of(index), sequence.pages[index]
            if self._page_of.setdefault(digest, page) == page:
                self._hash_of[page] = digest
        sequence.shared = full

    def lend(self, span: Span) -> None:
        """Offer a launched span's pages for copying. Copies precede a step, so no sooner."""
        if self._lending:
            for index in range(span.start // PAGE_TOKENS, pages_for(span.end)):
                self._lenders.add(span.sequence, index)

    def release(self, sequence: Sequence) -> None:
        # The tail goes first, since a page is of no use without those before it.
        for page in reversed(sequence.pages):
            if sequence.fault:
                self._forget(page)
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_of or page in self._lenders)
        sequence.pages = array("i")
        sequence.computed = sequence.shared = 0
        sequence.lender = None

    def forget_prefixes(self) -> None:
        self._page_of.clear()
        self._hash_of.clear()
        self._lenders = Lenders()

    def _forget(self, page: int) -> None:
        self._lenders.remove(page)
        if page in self._hash_of:
            del self._page_of[self._hash_of.pop(page)]
