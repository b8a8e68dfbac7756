"""The pages of the KV cache: who holds each, and which prefix it can serve again."""

from bisect import bisect_right
from collections import OrderedDict
from itertools import repeat, takewhile
from typing import NamedTuple

from tokenspool.worker.engine.native.cache.partial_pages import PartialPages
from tokenspool.worker.engine.native.cache.states import StatePool
from tokenspool.worker.engine.native.cache.windows import SCRATCH_PAGE, Windows
from tokenspool.worker.engine.native.sequence import Sequence
from tokenspool.worker.kernels.paging import PAGE_TOKENS


class Prefix(NamedTuple):
    """What the cache has of a sequence."""

    pages: list[int]  # As in `Sequence.pages`, up to where it can be resumed.
    edge: int  # How many pages of tokens that is.
    parting: int  # How many pages match, which is more if no recurrent state was kept there.


class PagePool:
    """A page is shared only once it is full, so no holder ever writes to a shared page."""

    def __init__(
        self, pages: int, windows: Windows, states: StatePool | None = None, copying: bool = False
    ) -> None:
        """With `copying`, the end of a prefix that fills no page is copied, and not computed."""
        self.size, self.windows, self.states, self.tables = pages, windows, states, windows.tables
        self._copying = copying and not (windows.sliding or states)
        self._partial = PartialPages()
        self._planned: list[tuple[Sequence, int]] = []  # Each with the first page that it fills.
        self._holders = [0] * (pages + 1)
        # In the order of reuse: pages that serve no prefix, then the longest unused.
        self._free = OrderedDict.fromkeys(range(SCRATCH_PAGE + 1, pages + 1))
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._unshared = 1.0  # Of the pages of the last prompts, the part that nobody held yet.

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def longest(self) -> int:
        """The most tokens that one sequence has room for."""
        return bisect_right(range(2**31), self.size, key=self.windows.most_pages) - 1

    def room_for_prompts(self) -> int:
        """Estimate how many prompt tokens would fit, if they share pages as recent prompts did."""
        return int(self.free * PAGE_TOKENS / self.tables / max(self._unshared, 1 / 16))

    def room_of(self, sequence: Sequence) -> int:
        """The tokens up to the end of its last page."""
        return len(sequence.pages) // self.tables * PAGE_TOKENS

    def held_by(self, sequence: Sequence) -> int:
        return len(sequence.pages) - sequence.pages.count(SCRATCH_PAGE)

    def demand(self, sequence: Sequence) -> tuple[int, int]:
        """If it were admitted now: the free pages that it would take, and the tokens to compute."""
        prefix, tokens = self._cached_prefix(sequence), len(sequence.tokens)
        shared = sum(self._holders[page] > 0 for page in prefix.pages)
        return self.windows.most_pages(tokens) - shared, tokens - prefix.edge * PAGE_TOKENS

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence pages for all its tokens, starting with its cached prefix.

        With windows, there only has to be room: it takes pages as it gives others back.
        """
        (pages, edge, parting), holders = self._cached_prefix(sequence), self._holders
        cached = [page for page in pages if page != SCRATCH_PAGE]
        unheld = [page for page in cached if not holders[page]]
        most = self.windows.most_pages(len(sequence.tokens))
        if (needed := most - len(cached) + len(unheld)) > self.free:
            return False
        if self.states and not self.states.admit(sequence, edge, parting):
            return False
        self._unshared += (needed / most - self._unshared) / 8
        for page in unheld:
            del self._free[page]
        for page in cached:
            holders[page] += 1
        sequence.pages, sequence.offered = pages, edge
        sequence.page_to_copy, copied = self._partial.find(sequence, edge)
        sequence.computed = edge * PAGE_TOKENS + copied
        return self.windows.sliding or self.grow(sequence, sequence.computed, len(sequence.tokens))

    def grow(self, sequence: Sequence, start: int, end: int) -> bool:
        """Take pages for the tokens from `start` to `end`, and free those behind their window."""
        pages = sequence.pages
        if self.windows.sliding:
            for entry in [*self.windows.out_of_sight(pages, start // PAGE_TOKENS)]:
                self._give_back([pages[entry]])
                pages[entry] = SCRATCH_PAGE
        while len(pages) * PAGE_TOKENS < end * self.tables:
            if len(self._free) < self.tables:
                return False
            for _ in range(self.tables):
                page, _ = self._free.popitem(last=False)
                self._forget(page)
                self._holders[page] = 1
                pages.append(page)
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
        """Free a sequence's pages. Its output joins the prefix cache, for a chat's next turn."""
        if sequence.computed > len(sequence.request.prompt) and not sequence.fault:
            self._offer_full_pages(sequence)
            if self._copying:
                self._partial.add(sequence, sequence.offered)
        # The tail goes first, since a page is of no use without those before it.
        self._give_back(sequence.pages[::-1])
        if self.states:
            self.states.release(sequence)
        sequence.pages = []
        sequence.computed = sequence.offered = 0

    def forget(self, pages: list[int]) -> None:
        """Serve no prefix from these any more, since what they hold is wrong."""
        for page in pages:
            self._forget(page)
        if self.states:
            self.states.forget_prefixes()

    def forget_prefixes(self) -> None:
        self.forget([*self._key_of])
        self._partial = PartialPages()

    def _cached_prefix(self, sequence: Sequence) -> Prefix:
        keys = self._keys(sequence, 0, sequence.first_logit_row // PAGE_TOKENS)
        found = map(self._page_of.get, keys, repeat(SCRATCH_PAGE))
        if not (self.windows.sliding or self.states):
            pages = [*takewhile(SCRATCH_PAGE.__ne__, found)]
            return Prefix(pages, len(pages), len(pages))
        entries, edges = self.windows.edges_to_resume_at(found)
        edge = self.states.last_snapshot(sequence, edges) if self.states else edges[-1]
        return Prefix(self.windows.in_sight(entries, edge), edge, edges[-1])

    def _offer_full_pages(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        keys = self._keys(sequence, sequence.offered, full)
        for key, page in zip(keys, sequence.pages[sequence.offered * self.tables :], strict=False):
            if page != SCRATCH_PAGE and self._page_of.setdefault(key, page) == page:
                self._key_of[page] = key
        sequence.offered = full

    def _keys(self, sequence: Sequence, first: int, end: int) -> list[bytes]:
        """A page's key is the hash of all the tokens up to its end, and its table."""
        hashes = sequence.hashes(end)[first + 1 : end + 1]
        if self.tables == 1:
            return hashes
        return [digest + bytes([table]) for digest in hashes for table in range(self.tables)]

    def _give_back(self, pages: list[int]) -> None:
        for page in pages:
            if page != SCRATCH_PAGE:
                self._holders[page] -= 1
                if not self._holders[page]:
                    self._free[page] = None
                    self._free.move_to_end(page, last=page in self._key_of or page in self._partial)

    def _forget(self, page: int) -> None:
        self._partial.remove(page)
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
