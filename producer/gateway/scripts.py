"""Calling the gateway's own Lua scripts, each of which is a file of functions."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgpack

from tokenspool.producer.client.wire.link import Link
from tokenspool.schemas import ledger
from tokenspool.schemas.errors import LedgerError


class _Variant:
    def __init__(self, source: str, flags: str) -> None:
        self.text = f"#!lua flags={flags}\n{source}"
        self.digest = hashlib.sha1(self.text.encode(), usedforsecurity=False).hexdigest()


class Script:
    def __init__(self, path: Path, adding: Collection[str]) -> None:
        """A full Redis refuses the `adding` functions. All else goes on, since it leads to room."""
        source = path.read_text(encoding="utf-8")
        self._adding = adding
        self._refusable, self._always = _Variant(source, ""), _Variant(source, "allow-oom")

    async def call(
        self, link: Link, function: str, request: Mapping[str, Any], *followed_by: ledger.Call
    ) -> bytes:
        """The function's answer, as msgpack."""
        script = self._refusable if function in self._adding else self._always
        # The msgpack in Redis predates `bin`.
        packed = msgpack.packb(request, use_bin_type=False, unicode_errors="surrogatepass")
        call = ("EVALSHA", script.digest, 0, function, packed)
        reply, *_ = await link.send(call, *followed_by)
        if isinstance(reply, LedgerError):  # As a rule, this Redis has not seen the script yet.
            [reply] = await link.send(("EVAL", script.text, 0, function, packed))
        answer: bytes = ledger.accepted(reply)
        return answer
