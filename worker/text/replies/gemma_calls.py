"""Gemma 4's calls, `call:name{key:<|"|>text<|"|>,count:5}`, read as JSON.

The notation is JSON's, but keys are bare, and a string stands between two quote tokens with nothing
escaped. JSON's own strings are taken too: a grammar has the model write those where a schema asks
for more than the notation can enforce.
"""

import json
import re
from typing import NamedTuple

import regex

from tokenspool.worker.text.replies.calls import Call, Functions, Groups, json_object

QUOTE = '<|"|>'

_HEAD = re.compile(r"\s*+call:([^\s{]{1,128})\s*+(?=\{)")
_CLOSING_QUOTE = regex.compile(regex.escape(QUOTE))
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"'
# Only what follows shows where something bare ends, and whether it is a key.
_PIECE = re.compile(
    rf"\s*+(?:(?P<quote>{re.escape(QUOTE)})|(?P<mark>[][{{}},:])|(?P<string>{_JSON_STRING})"
    r'|(?P<key>[^][{},:"<]{1,256}+)(?=:)|(?P<word>[-+.\w]{1,256}+)(?=\s*+[]},]))'
)
_SPACED = {",": ", ", ":": ": "}
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}  # As templates print them.


class PartialGemma:
    """Reads a call while the model is still writing it."""

    def __init__(self, start: int) -> None:
        self.name: str | None = None  # Set once the arguments have begun.
        self.at = start  # All before this has been read.
        self._depth, self._in_string = 0, False

    def advance(self, text: str) -> str:
        """What `text`, the call so far, adds to the arguments. It never adds their last brace."""
        if self.name is None:
            if not (head := _HEAD.match(text, self.at)):
                return ""
            self.name, self.at = head[1], head.end()
        added = []
        while more := self._more_of_string(text) if self._in_string else self._piece(text):
            added.append(more)
        return "".join(added)

    def _more_of_string(self, text: str) -> str:
        quote = _CLOSING_QUOTE.search(text, self.at, partial=True)
        assert quote  # At the least, one may begin at the end.
        more = json.dumps(text[self.at : quote.start()], ensure_ascii=False)[1:]
        if quote.partial:
            self.at = quote.start()
            return more[:-1]
        self.at, self._in_string = quote.end(), False
        return more

    def _piece(self, text: str) -> str:
        """Empty at the last brace, and at anything that is not whole yet, or not the notation."""
        if not (piece := _PIECE.match(text, self.at)):
            return ""
        if mark := piece["mark"]:
            if mark in "]}" and self._depth == 1:
                return ""
            self._depth += (mark in "[{") - (mark in "]}")
        self.at, self._in_string = piece.end(), bool(piece["quote"])
        if key := piece["key"]:
            return json.dumps(key.rstrip(), ensure_ascii=False)
        if word := piece["word"]:
            return _PYTHON_WORDS.get(word, word)
        return _SPACED.get(mark, mark) if mark else piece["string"] or '"'


def read_gemma(groups: Groups, body: str, functions: Functions) -> list[Call]:
    call = PartialGemma(0)
    arguments = call.advance(body)
    if not call.name or body[call.at :].strip() != "}":
        raise ValueError("not a name and arguments")
    return [Call(call.name, json_object(arguments + "}"))]


class InGemmaString(NamedTuple):
    """Whether a call so far ends between two quote tokens."""

    inside: bool = False

    def after(self, text: str) -> "InGemmaString":
        return InGemmaString(self.inside != bool(text.count(QUOTE) % 2))
