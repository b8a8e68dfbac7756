"""A request in progress."""

import hashlib
from array import array

from tokenspool.worker.engine.interface import Fault, Request, Score
from tokenspool.worker.engine.native.images.layout import Layout
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.slots import BASE_SLOT, PADDING_SLOT


class Sequence:
    """A list of tokens, of which the first few are computed. It never leaves the host."""

    __slots__ = (
        "_hashes",
        "adapter_slot",
        "alone_until",
        "cached",
        "check_at",
        "computed",
        "fault",
        "finished",
        "generates",
        "layout",
        "offered",
        "page_to_copy",
        "pages",
        "priority",
        "prompt_scores",
        "request",
        "scores",
        "slot",
        "stop_ids",
        "taken",
        "tokens",
    )

    def __init__(self, request: Request) -> None:
        self.request = request
        # The device may have sampled one more by now.
        self.tokens = [*request.prompt, *request.resumed]
        self.taken = len(self.tokens)  # The text layer has those before this position.
        # Until it has this many tokens, or one of these, a new one needs only to be appended.
        self.check_at, self.stop_ids = 0, request.stop_ids

        self.priority = request.priority
        self.generates = request.max_tokens > 0  # Otherwise it only scores.
        self.slot = PADDING_SLOT  # It has one of its own only while it runs.
        self.adapter_slot = BASE_SLOT
        self.layout = Layout(request.images) if request.images else None
        # Tokens whose K and V are in `pages`. While it decodes, the scheduler has a later count.
        self.computed = 0
        self.alone_until = 0  # After a failed step, it runs alone up to here.

        self.pages: list[int] = []  # With several page tables, theirs in turns; see windows.py.
        self.cached: int | None = None  # Prompt tokens that it found cached, when it first ran.
        self.offered = 0  # How many pages of its tokens the prefix cache has been offered.
        # A cached page that starts with the same tokens as this sequence's first uncached one.
        # Copying it, at admission, saves computing those tokens.
        self.page_to_copy: int | None = None
        salt = request.scope.encode()
        # Of another length than a page's hash, so that no salt can pass for a prefix.
        self._hashes = [hashlib.sha512(salt).digest() if salt else b""]

        self.scores: list[Score] = []  # Of the generated tokens that have not been taken.
        self.prompt_scores: list[Score] = []  # From `score_from` on, then those of `last_tokens`.
        self.finished = False
        self.fault: Fault | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def first_logit_row(self) -> int:
        """The first position whose logits have yet to come back. Row i predicts token i + 1."""
        request = self.request
        if request.score_from is not None:
            unscored = request.score_from + len(self.prompt_scores)
            if unscored < len(request.prompt):
                return unscored - 1
        return len(self.tokens) - 1

    def contents(self, start: int, end: int) -> list[object]:
        """These tokens, but with each image's digest in place of its first, which tells nothing."""
        if not self.layout:
            return [*self.tokens[start:end]]
        digests = self.layout.digests
        return [digests.get(at, token) for at, token in enumerate(self.tokens[start:end], start)]

    def hashes(self, pages: int) -> list[bytes]:
        """Item i is the hash of the scope and of all before page i, up to i = `pages` or more.

        It is cryptographic, because a collision would give one job another's context.
        """
        hashes, size = self._hashes, 4 * PAGE_TOKENS
        if pages >= len(hashes):
            unhashed = self.tokens[(len(hashes) - 1) * PAGE_TOKENS : pages * PAGE_TOKENS]
            data = array("i", unhashed).tobytes()
            for start in range(0, len(data), size):
                page = data[start : start + size]
                if self.layout:
                    page += self.layout.digests_in(len(hashes) - 1)
                hashes.append(hashlib.sha256(hashes[-1] + page).digest())
        return hashes
