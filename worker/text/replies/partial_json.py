"""Reading a call that is written as JSON, while the model is still writing it.

`calls.py` has the last word, once the call has closed. What is read here is always the start of the
arguments that it gives, if it accepts the call.
"""

import json
import re

# What stands before the arguments' opening brace, in each syntax.
IN_OBJECT = re.compile(
    r'\s*+\[?\s*+\{\s*+(?:"type"\s*+:\s*+"function"\s*+,\s*+)?'
    r'"name"\s*+:\s*+"(?P<name>[^"\\]{1,128})"\s*+,\s*+"(?:arguments|parameters)"\s*+:\s*+(?=\{)'
)
AFTER_NAME = re.compile(r"\s*+(?P<name>[^\s\[]{1,128})\s*+(?:\[CALL_ID\]\w*+)?\[ARGS\]\s*+(?=\{)")
AT_ONCE = re.compile(r"\s*+(?=\{)")

_OUTSIDE_STRINGS = frozenset(' \t\r\n{}[]:,"+-.0123456789Eeaflnrstu')


class PartialJson:
    def __init__(self, head: re.Pattern[str], start: int, name: str | None = None) -> None:
        """The body begins at `start`, with `head`. That names the function, unless `name` does."""
        self.name: str | None = None  # Set once the arguments have begun.
        self._head, self._at, self._named_by_marker = head, start, name
        self._depth, self._in_string, self._escaped = 0, False, False

    def advance(self, text: str) -> str:
        """What `text`, the call so far, adds to the arguments. It never adds their last brace."""
        if self.name is None:
            if not (head := self._head.match(text, self._at)):
                return ""
            self.name, self._at = self._named_by_marker or head["name"], head.end()
        added = []
        while self._at < len(text) and self._takes(character := text[self._at]):
            is_control = self._in_string and character < " "
            added.append(json.dumps(character)[1:-1] if is_control else character)
            self._at += 1
        return "".join(added)

    def _takes(self, character: str) -> bool:
        """False at the end of the object, and at anything that shows it to be no JSON."""
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = character == "\\" and not self._escaped
        elif character not in _OUTSIDE_STRINGS or (character in "]}" and self._depth == 1):
            return False
        else:
            self._in_string = character == '"'
            self._depth += (character in "[{") - (character in "]}")
        return True
