"""Reading a call in Qwen's XML form as JSON, while the model is still writing it.

A plain string is passed on as it grows. Any other value waits until the next parameter opens, since
only all of it tells its type. `xml_calls.py` has the last word, once the call has closed.
"""

import json
import re

import regex

from tokenspool.schemas.json_schema import Schema
from tokenspool.worker.text.replies.calls import Functions, json_at
from tokenspool.worker.text.replies.partial_json import AT_ONCE, PartialJson
from tokenspool.worker.text.replies.xml_calls import (
    CLOSING,
    OPENING,
    parameter,
    read_value,
    unquoted,
)

_FUNCTION = re.compile(r"\s*+<function=([^>\n]{1,128})>(?=\s*+\S)")
_TAG = re.compile(r"<parameter=[^>\n]{1,256}>")
_LONGEST_TAG = len("<parameter=>") + 256
_MAY_END = regex.compile(r"\n?(?:</parameter>|</function>|<parameter=)")
_MAY_HOLD_TAGS = re.compile(r'\s*+["\[{]')


class PartialXml:
    def __init__(self, start: int, functions: Functions) -> None:
        self.name: str | None = None
        self._functions = functions
        self._root: Schema = {}
        self._json: PartialJson | None = None  # If the arguments are one JSON object after all.
        self._closed: set[str] = set()  # The parameters that have been passed on whole.
        self._at = start  # Where the next one begins.
        self._given = 0  # How many characters of its JSON have been passed on,
        self._followed = 0  # and up to where in the text those go.
        self._searched = 0  # No new tag begins before this.

    def advance(self, text: str) -> str:
        """What `text`, the call so far, adds to the arguments. It never adds their last brace."""
        if self.name is None:
            if not (function := _FUNCTION.match(text, self._at)):
                return ""
            self.name, self._at = function[1], function.end()
            if self.name in self._functions:
                self._root = self._functions[self.name].parameters
            if AT_ONCE.match(text, self._at):
                self._json = PartialJson(AT_ONCE, self._at, self.name)
        return self._json.advance(text) if self._json else self._more_members(text)

    def _more_members(self, text: str) -> str:
        added = ""
        while (opening := OPENING.match(text, self._at)) and opening.end() < len(text):
            name, start = opening[1], opening.end()
            if name in self._closed:
                break
            key = (", " if self._closed else "{") + json.dumps(name, ensure_ascii=False) + ": "
            if not (whole := self._whole_value(text, start, name)):
                more = self._more_of_string(text, start, name, key)
                self._given += len(more)
                return added + more
            added += (key + whole[0])[self._given :]
            self._closed.add(name)
            self._at, self._given = whole[1], 0
        return added

    def _whole_value(self, text: str, start: int, name: str) -> tuple[str, int] | None:
        """As JSON and with its end, once no further text could change either."""
        tag = _TAG.search(text, max(start, self._searched))
        self._searched = tag.end() if tag else max(self._searched, len(text) - _LONGEST_TAG)
        if not tag:
            return None
        is_bare = unquoted(parameter(self._root, name), self._root)
        if not is_bare and _MAY_HOLD_TAGS.match(text, start):
            try:
                if not CLOSING.match(text, json_at(text, start)[1]):
                    return None
            except (ValueError, RecursionError):
                return None
        value, end = read_value(text, start, name, self._root)
        return (value, end) if OPENING.match(text, end) else None

    def _more_of_string(self, text: str, start: int, name: str, key: str) -> str:
        """Up to anything that may turn out to end the value."""
        if not (bare := unquoted(parameter(self._root, name), self._root)):
            return ""
        start = self._followed if self._given else start
        ending = _MAY_END.search(text, start, partial=True)
        self._followed = ending.start() if ending else len(text)
        more = text[start : self._followed]
        quoted = json.dumps(more, ensure_ascii=False)
        if self._given:
            return quoted[1:-1]
        may_be_null = bare[1] and len(more.strip()) <= len("null")
        return "" if may_be_null else key + quoted[:-1]
