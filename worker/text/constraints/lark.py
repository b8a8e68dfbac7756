"""A grammar for llguidance, put together from markers, free text and JSON Schemas."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tokenspool.schemas.json_schema import Schema

# A budget may close the thinking inside a character, so thinking is bytes and not text. With this
# option a regular expression matches bytes, except inside (?u:...).
_OPTIONS = '%llguidance {"allow_invalid_utf8": true}'
ANY_TEXT = "/(?su:.*)/"
_ANY_BYTES = r"/[^\xff]*/"  # To llguidance, 0xff starts a special token.
MAX_MEMBERS = 64  # The bits in a rule's parameter.


def escape(text: str) -> str:
    """For a regular expression between slashes."""
    return "".join(f"\\x{byte:02x}" for byte in text.encode())


def lacking(*markers: str) -> str:
    """A terminal for any bytes in which none of the markers is spelled out."""
    return f"{_ANY_BYTES} & ~({_ANY_BYTES} /{'|'.join(map(escape, markers))}/ {_ANY_BYTES})"


class Lark:
    """Each method returns an expression to use in a rule."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are those to refer to by id."""
        self.tokens = tokens
        self._lines: list[str] = []

    def rule(self, expression: str, options: str = "") -> str:
        self._lines.append(f"r{len(self._lines)}{options}: {expression}")
        return f"r{len(self._lines) - 1}"

    def recursive(self, expression: Callable[[str], str]) -> str:
        """`expression` is given the rule's own name."""
        at = len(self._lines)
        self._lines.append("")
        self._lines[at] = f"r{at}: {expression(f'r{at}')}"
        return f"r{at}"

    def terminal(self, expression: str) -> str:
        self._lines.append(f"T{len(self._lines)}: {expression}")
        return f"T{len(self._lines) - 1}"

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.tokens[each]}]>" if each in self.tokens else json.dumps(each)
            for each in self._split(text)
        )

    def until(self, marker: str, text: str | None = None) -> str:
        """Free text, then the marker. `text` is a terminal to use if the marker is a token."""
        if self._split(marker)[0] in self.tokens:
            return f"{text or self.terminal(lacking(marker))}? {self.literal(marker)}"
        return self.rule(self.terminal(f"{_ANY_BYTES} /{escape(marker)}/"), "[lazy]")

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps(schema))

    def unordered(self, members: Mapping[str, str], required: Collection[str], between: str) -> str:
        """Each of the members' expressions at most once, with the required ones in their order.

        The rule has a parameter, with a bit for each member that has been written.
        """
        name, earlier, first, later = f"u{len(self._lines)}", None, [], []
        for bit, (key, member) in enumerate(members.items()):
            condition = f"bit_clear({bit})"
            if key in required and earlier is not None:
                condition = f"and({condition}, bit_set({earlier}))"
            else:
                first.append(f"{member} {name}::{1 << bit:#x}")
            later.append(f"{between} {member} {name}::set_bit({bit}) %if {condition}")
            earlier = bit if key in required else earlier
        later.append('""' if earlier is None else f'"" %if bit_set({earlier})')
        self._lines.append(f"{name}::_: {' | '.join(later)}")
        return self.rule(" | ".join([*first, *['""'] * (earlier is None)]))

    def grammar(self, start: str, answer: str | None) -> str:
        """`answer` is a whole grammar, which `start` may use as @answer."""
        lines = _OPTIONS, f"start: {start}", *self._lines
        grammars: list[Any] = [{"lark_grammar": "\n".join(lines)}]
        if answer:
            is_json = answer.lstrip().startswith("{")
            first, *more = json.loads(answer)["grammars"] if is_json else [{"lark_grammar": answer}]
            grammars += [first | {"name": "answer"}, *more]
        return json.dumps({"grammars": grammars})

    def _split(self, text: str) -> list[str]:
        names = sorted((name for name in self.tokens if name in text), key=len, reverse=True)
        pattern = "|".join(map(re.escape, names)) or "(?!)"
        return [each for each in re.split(f"({pattern})", text) if each]
