"""`tool_call_deltas`: a call's name and arguments, as the model writes them.

Each token adds its own deltas, so the array is the same however the chunks are cut. The arguments'
last brace is held back until the call has closed and been accepted. So those of a call that is cut
off or malformed are never valid JSON, and no reader can take them for whole.
"""

from collections.abc import Callable
from typing import Any

from tokenspool.worker.text.replies import calls, gemma_calls
from tokenspool.worker.text.replies.calls import Call, Functions
from tokenspool.worker.text.replies.gemma_calls import PartialGemma
from tokenspool.worker.text.replies.partial_json import AFTER_NAME, AT_ONCE, IN_OBJECT, PartialJson
from tokenspool.worker.text.replies.partial_xml import PartialXml
from tokenspool.worker.text.replies.scanner import OpenCall
from tokenspool.worker.text.replies.xml_calls import read_xml

PartialCall = PartialJson | PartialXml | PartialGemma


class CallDeltas:
    def __init__(self, functions: Functions, call_id: Callable[[int, Call], str]) -> None:
        self.unreleased: list[dict[str, Any]] = []
        self._functions, self._call_id = functions, call_id
        self._partial: PartialCall | None = None
        self._begun = 0
        # Of the call whose first delta has been made, and whose last has not.
        self._id = self._name = ""
        self._arguments: list[str] = []

    @property
    def streaming(self) -> bool:
        return bool(self._id)

    def follow(self, call: OpenCall, text_offset: int) -> None:
        """After each token of an open call. `text_offset` is the length of the text before it."""
        self._partial = self._partial or _partial_call(call, self._functions)
        if not self._partial:
            return
        more = self._partial.advance(call.text)
        if (name := self._partial.name) and name in self._functions:
            opening = {} if self.streaming else self._begin(name, text_offset)
            if opening or more:
                self._add(opening, more)

    def complete(self, call: Call, text_offset: int) -> str:
        """Add what is left of an accepted call, which may be all of it. Returns its id."""
        if not (call.name == self._name and call.arguments.startswith("".join(self._arguments))):
            self.abandon()  # As when the model has written a key twice, and the second one counts.
        opening = {} if self.streaming else self._begin(call.name, text_offset)
        id, rest = self._id, call.arguments[sum(map(len, self._arguments)) :]
        self._add(opening | {"status": "completed"}, rest)
        self._forget()
        return id

    def abandon(self, written: str = "") -> None:
        """The open call has turned out to be none."""
        if self.streaming:
            self._add({"status": "incomplete", "written": written}, "")
        self._forget()

    def _begin(self, name: str, text_offset: int) -> dict[str, Any]:
        self._id, self._name = self._call_id(self._begun, Call(name, "")), name
        self._begun += 1
        return {"id": self._id, "name": name, "text_offset": text_offset}

    def _add(self, keys: dict[str, Any], arguments: str) -> None:
        self._arguments.append(arguments)
        self.unreleased.append({"index": self._begun - 1, **keys, "arguments": arguments})

    def _forget(self) -> None:
        self._partial, self._id, self._name, self._arguments = None, "", "", []


def _partial_call(call: OpenCall, functions: Functions) -> PartialCall | None:
    """None for the syntax of a response template, which can read only a whole call."""
    match call.region.read:
        case calls.read_objects:
            return PartialJson(IN_OBJECT, call.body)
        case calls.read_named:
            return PartialJson(AFTER_NAME, call.body)
        case calls.read_arguments:
            return PartialJson(AT_ONCE, call.body, call.groups["name"])
        case gemma_calls.read_gemma:
            return PartialGemma(call.body)
    return PartialXml(call.body, functions) if call.region.read is read_xml else None
