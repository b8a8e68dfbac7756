"""A schema's values in the notation of Gemma 4's calls (replies/gemma_calls.py).

A part of the schema that has no rule here, such as a string's format, is written as JSON, which
llguidance enforces and the reader takes too.
"""

import json
import re
from functools import cached_property

from tokenspool.schemas.json_schema import Schema
from tokenspool.worker.text.constraints.key_order import (
    MAX_DEPTH,
    JsonRules,
    TooCostly,
    choices_of,
    members_of,
)
from tokenspool.worker.text.constraints.lark import Lark, escape, lacking
from tokenspool.worker.text.json_schemas import has_only_plain_references
from tokenspool.worker.text.replies.gemma_calls import QUOTE

_BARE_KEY = r"[A-Za-z_][A-Za-z0-9_.-]*"
_OF_ONE_TYPE = {
    "string": {"minLength", "maxLength", "pattern"},
    "array": {"items", "minItems", "maxItems", "uniqueItems"},  # No grammar enforces the last.
}
_ANCHORED = re.compile(r"\^([^/\n]*[^/\n\\])\$")  # A slash would end it in the grammar.


def in_gemma_notation(lark: Lark, root: Schema) -> str | None:
    """An expression for a call's arguments. None if the schema cannot be taken apart."""
    try:
        return _GemmaRules(lark, root).value(root, 0) if has_only_plain_references(root) else None
    except TooCostly:
        return None


class _GemmaRules(JsonRules):
    def value(self, schema: object, depth: int) -> str:
        self._spend(64)
        own = depth <= MAX_DEPTH and self._expression(self._rules(schema), depth + 1)
        return self._lark.rule(own) if own else self._whole(schema)

    def _expression(self, rules: Schema, depth: int) -> str | None:
        if members := members_of(rules):  # The template shows the model its keys sorted.
            pairs = {key: self._pair(key, members[key], depth) for key in sorted(members)}
            inside = self._lark.unordered(pairs, rules.get("required", ()), '","')
            return f'"{{" {inside} "}}"'
        if choices := choices_of(rules) or _by_type(rules):
            return " | ".join(self.value(each, depth) for each in choices)
        if not rules:
            return self._anything
        if words := _words(rules):
            return self._quoted(" | ".join(f"/{escape(each)}/" for each in words))
        kind, others = str(rules.get("type")), rules.keys() - {"type"}
        if kind == "object" and not others:
            return self._object(self._anything)
        if kind not in _OF_ONE_TYPE or others - _OF_ONE_TYPE[kind]:
            return None
        return self._string(rules) if kind == "string" else self._array(rules, depth)

    def _pair(self, key: str, schema: object, depth: int) -> str:
        written = key if re.fullmatch(_BARE_KEY, key) else json.dumps(key, ensure_ascii=False)
        return f"{json.dumps(written + ':', ensure_ascii=False)} {self.value(schema, depth)}"

    def _string(self, rules: Schema) -> str | None:
        least, most = int(rules.get("minLength", 0)), rules.get("maxLength")
        length = f"{least},{'' if most is None else int(most)}"
        text = f"/(?su:.{{{length}}})/ & {lacking(QUOTE)}"
        if "pattern" not in rules:
            return self._quoted(text, may_be_empty=not least)
        whole = _ANCHORED.fullmatch(str(rules["pattern"]))
        return self._quoted(f"{text} & /{whole[1]}/") if whole else None

    def _quoted(self, pattern: str, may_be_empty: bool = False) -> str:
        lark, quote = self._lark, self._lark.literal(QUOTE)
        if QUOTE not in lark.tokens:  # Only as one terminal can the text end where it should.
            return f"{quote} {lark.terminal(f'({pattern}) {quote}')}"
        return f"{quote} {lark.terminal(pattern)}{'?' * may_be_empty} {quote}"

    def _array(self, rules: Schema, depth: int) -> str | None:
        least, most = int(rules.get("minItems", 0)), rules.get("maxItems")
        if not isinstance(items := rules.get("items", {}), dict) or most in (0, 1):
            return None
        item = self.value(items, depth)
        more = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        return f'"[" ({item} ("," {item}){{{more}}}){"" if least else "?"} "]"'

    def _object(self, value: str) -> str:
        pair = f'({self._lark.terminal(f"/{_BARE_KEY}/")} | {self._string({})}) ":" {value}'
        return f'"{{" ({pair} ("," {pair})*)? "}}"'

    @cached_property
    def _anything(self) -> str:
        scalar = self._whole({"type": ["number", "boolean", "null"]})
        return self._lark.recursive(
            lambda value: (
                f"{scalar} | {self._string({})} | {self._object(value)}"
                f' | "[" ({value} ("," {value})*)? "]"'
            )
        )


def _words(rules: Schema) -> list[str]:
    """Of a schema that is only a list of strings, each of which the notation can hold."""
    words = rules.get("enum", [rules.get("const")])
    if (
        rules.keys() - {"type"} not in ({"enum"}, {"const"})
        or rules.get("type", "string") != "string"
    ):
        return []
    return (
        words if all(isinstance(each, str) and each and QUOTE not in each for each in words) else []
    )


def _by_type(rules: Schema) -> list[object]:
    """A schema that is only a list of types, as one for each."""
    kinds = rules.get("type")
    return [{"type": each} for each in kinds] if isinstance(kinds, list) and len(rules) == 1 else []
