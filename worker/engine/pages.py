"""The pages of the KV cache: who holds each, and which prefix it can serve again."""

from collections import OrderedDict

from tokenspool.worker.engine.partial_pages import PartialPages
from tokenspool.worker.engine.sequence import Sequence
from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for

# Padding rows write here, so it is never handed out.
SCRATCH_PAGE = 0


class PagePool:
    """A page is shared only once it is full, so no holder ever writes to a shared page."""

    def __init__(self, pages: int, copying: bool = False) -> None:
        """With `copying`, the end of a prefix that fills no page is copied, and not computed."""
        self.size = pages
        self._copying, self._partial = copying, PartialPages()
        self._planned: list[tuple[Sequence, int]] = []  # Each with the first page that it fills.
        self._holders = [0] * (pages + 1)
        # In the order of reuse: pages that serve no prefix, then the longest unused.
        self._free = OrderedDict.fromkeys(range(SCRATCH_PAGE + 1, pages + 1))
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._unshared = 1.0  # Of the pages of the last prompts, the part that nobody held yet.

    @property
    def free(self) -> int:
        return len(self._free)

    def room_for_prompts(self) -> int:
        """In tokens, if they share as much with running sequences as the last ones did."""
        return int(self.free * PAGE_TOKENS / max(self._unshared, 1 / 16))

    def demand(self, sequence: Sequence) -> tuple[int, int]:
        """If it were admitted now: the free pages that it would take, and the tokens to compute."""
        cached, tokens = self._cached_prefix(sequence), len(sequence.tokens)
        shared = sum(self._holders[page] > 0 for page in cached)
        return pages_for(tokens) - shared, tokens - len(cached) * PAGE_TOKENS

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence pages for all its tokens, starting with its cached prefix."""
        cached, holders = self._cached_prefix(sequence), self._holders
        unheld = [page for page in cached if not holders[page]]
        pages = pages_for(len(sequence.tokens))
        if (needed := pages - len(cached) + len(unheld)) > self.free:
            return False
        self._unshared += (needed / pages - self._unshared) / 8
        for page in unheld:
            del self._free[page]
        for page in cached:
            holders[page] += 1
        sequence.pages, sequence.offered = cached, len(cached)
        sequence.page_to_copy, copied = self._partial.find(sequence, len(cached))
        sequence.computed = len(cached) * PAGE_TOKENS + copied
        return self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        while len(sequence.pages) * PAGE_TOKENS < tokens:
            if not self._free:
                return False
            page, _ = self._free.popitem(last=False)
            self._forget(page)
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def offer_planned(self, sequence: Sequence) -> None:
        """Let later sequences share or copy what the step that is being scheduled will compute.

        Every layer stores a whole step's K and V before it attends. So a sequence that joins the
        same step can already share full pages, and jobs that arrive together compute a prefix
        once. Copies are made before a step runs, so those must wait for `end_step`.
        """
        if self._copying:
            self._planned.append((sequence, sequence.offered))
        self._offer_full_pages(sequence)

    def end_step(self) -> None:
        for sequence, first in self._planned:
            self._partial.add(sequence, first)
        self._planned.clear()

    def release(self, sequence: Sequence) -> None:
        """What it has decoded is offered only now: a chat's next turn cannot come any sooner."""
        if sequence.computed > len(sequence.request.prompt) and not sequence.fault:
            self._offer_full_pages(sequence)
            if self._copying:
                self._partial.add(sequence, sequence.offered)
        # The tail goes first, since a page is of no use without those before it.
        for page in reversed(sequence.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_of or page in self._partial)
        sequence.pages = []
        sequence.computed = sequence.offered = 0

    def forget(self, pages: list[int]) -> None:
        """Serve no prefix from these any more, since what they hold is wrong."""
        for page in pages:
            self._forget(page)

    def forget_prefixes(self) -> None:
        self._page_of.clear()
        self._hash_of.clear()
        self._partial = PartialPages()

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        cached, most = [], sequence.first_logit_row // PAGE_TOKENS
        for page in map(self._page_of.get, sequence.hashes(most)[1 : most + 1]):
            if page is None:
                break
            cached.append(page)
        return cached

    def _offer_full_pages(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        hashes = sequence.hashes(full)
        for index in range(sequence.offered, full):
            digest, page = hashes[index + 1], sequence.pages[index]
            if self._page_of.setdefault(digest, page) == page:
                self._hash_of[page] = digest
        sequence.offered = full

    def _forget(self, page: int) -> None:
        self._partial.remove(page)
        if page in self._hash_of:
            del self._page_of[self._hash_of.pop(page)]
