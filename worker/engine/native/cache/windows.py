"""Which pages a sequence needs, when some of a model's layers see only a window of its tokens.

A sequence has a page table for each group of layers; `models/cache_layout.py` says why. Its `pages`
list them all in turns: entry `index * tables + table` holds the 16 tokens from `16 * index` on.
"""

from collections.abc import Iterator

from tokenspool.worker.kernels.paging import PAGE_TOKENS, pages_for

# Padding rows write here, so it is never handed out. It also stands for a page that was given back.
SCRATCH_PAGE = 0


class Windows:
    def __init__(self, sizes: tuple[int, ...] = (0,), step_tokens: int = 0) -> None:
        """`sizes` says how many positions each table's layers see, or 0 for all."""
        self.sizes, self.tables, self.sliding = sizes, len(sizes), any(sizes)
        # A step may start late in a page, and its first token's window reaches back from there.
        self._in_a_step = pages_for(PAGE_TOKENS - 1 + step_tokens)

    def most_pages(self, tokens: int) -> int:
        """What a sequence holds at its fullest, on its way to this many tokens."""
        every = pages_for(tokens)
        if not self.sliding:
            return every
        windowed = [min(every, pages_for(size) + self._in_a_step) for size in self.sizes if size]
        return sum(windowed) + every * self.sizes.count(0)

    def out_of_sight(self, pages: list[int], edge: int) -> Iterator[int]:
        """The entries of `pages` that are held, and that no token from page `edge` on sees."""
        for table, size in enumerate(self.sizes):
            for index in reversed(range(_first_seen(edge, size))):
                if pages[entry := index * self.tables + table] == SCRATCH_PAGE:
                    break
                yield entry

    def edges_to_resume_at(self, cached: Iterator[int]) -> tuple[list[int], list[int]]:
        """Find where a sequence could resume, since all that its next token sees is cached.

        `cached` has the entries of its prefix, with the scratch page for those that are missing.
        Returns the entries that were read, and each such place as a number of pages.
        """
        entries, edges, last_missing = list[int](), [0], [-1] * self.tables
        for index, row in enumerate(zip(*[cached] * self.tables, strict=True)):
            for table, page in enumerate(row):
                if page == SCRATCH_PAGE:
                    if not self.sizes[table]:
                        return entries, edges
                    last_missing[table] = index
            entries += row
            pairs = zip(last_missing, self.sizes, strict=True)
            if all(missing < _first_seen(index + 1, size) for missing, size in pairs):
                edges.append(index + 1)
        return entries, edges

    def in_sight(self, entries: list[int], edge: int) -> list[int]:
        """The entries before page `edge`, with the scratch page for those out of its sight."""
        seen = entries[: edge * self.tables]
        for table, size in enumerate(self.sizes):
            unseen = _first_seen(edge, size)
            seen[table : unseen * self.tables : self.tables] = [SCRATCH_PAGE] * unseen
        return seen


def _first_seen(edge: int, size: int) -> int:
    """The oldest page that the first token of page `edge` sees."""
    return max(edge * PAGE_TOKENS + 1 - size, 0) // PAGE_TOKENS if size else 0
