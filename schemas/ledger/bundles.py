"""Many calls about jobs as one call of the ledger, with the same replies.

redis-py takes longer to write a command and to read its reply than Redis takes to run it.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgpack
from redis.exceptions import ResponseError

Call = tuple[str | bytes | int | float, ...]

# New jobs go apart, because a full Redis must refuse them and nothing else.
_BUNDLE_FOR: dict[object, str] = {
    "tokenspool_submit": "tokenspool_submit_bundle",
    **dict.fromkeys(
        ["tokenspool_status", "tokenspool_cancel", "tokenspool_release", "XRANGE"],
        "tokenspool_bundle",
    ),
}
_FEWEST, _MOST = 4, 512  # Calls in one. Redis serves nobody else meanwhile.


class Bundles:
    """Neighbouring calls are bundled, so all keep their order."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls: list[Call] = []
        self._sizes: list[int] = []  # Of each of `calls`; 0 for one that is no bundle.
        for bundle, group in groupby(calls, _bundle_for):
            alike = list(group)
            # A range that is read for its own sake may have thousands of entries.
            if bundle is None or (len(alike) < _FEWEST and alike[0][0] != "XRANGE"):
                self.calls += alike
                self._sizes += [0] * len(alike)
                continue
            for start in range(0, len(alike), _MOST):
                entries = [_entry(call) for call in alike[start : start + _MOST]]
                # As in `Link`, an id that is no Unicode is for the ledger to refuse. The msgpack
                # in Redis predates `bin`.
                packed = msgpack.packb(entries, use_bin_type=False, unicode_errors="surrogatepass")
                self.calls.append(("FCALL", bundle, 0, packed))
                self._sizes.append(len(entries))

    def unpack(self, replies: list[Any]) -> list[Any]:
        """From a reply for each of `calls` to one for each of the original calls."""
        unpacked = []
        for reply, size in zip(replies, self._sizes, strict=True):
            if not size or isinstance(reply, Exception):
                unpacked += [reply] * (size or 1)
                continue
            for each in msgpack.unpackb(reply, raw=True):
                refused = type(each) is dict
                unpacked.append(ResponseError(each[b"err"].decode()) if refused else each)
        return unpacked


def left_out(reply: object) -> bool:
    """Whether the call has to be sent again by itself. Only a read ever has to."""
    return isinstance(reply, ResponseError) and str(reply).startswith("UNBUNDLE")


def _bundle_for(call: Call) -> str | None:
    return _BUNDLE_FOR.get(call[1] if call[0] == "FCALL" else call[0])


def _entry(call: Call) -> Call:
    """The function's name and its arguments, which are all strings to Redis."""
    words = (call[1], *call[3:]) if call[0] == "FCALL" else call
    return tuple([word if type(word) is bytes else str(word) for word in words])
