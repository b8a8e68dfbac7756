"""JSON whose optional keys may come in any order.

llguidance takes an object's keys in the schema's order. A model that writes a later optional key
first could then never write an earlier one. So here the objects are rules of our own, and only
their values are llguidance's. Required keys keep their order, since it is how a schema asks for
reasons before a verdict.
"""

import json

from tokenspool.schemas.json_schema import Schema
from tokenspool.worker.text.constraints.lark import MAX_MEMBERS, Lark
from tokenspool.worker.text.json_schemas import (
    DEFINITIONS,
    LAYOUT,
    has_only_plain_references,
    resolved,
    shared_parts,
)

MAX_DEPTH = 6
MAX_BYTES = 2**18  # Each value that refers to a definition is compiled with a copy of them all.
_OF_THE_ROOT = {"$schema", "x-guidance", *DEFINITIONS}


class TooCostly(Exception):
    pass


def in_any_order(lark: Lark, root: Schema) -> str | None:
    """An expression for the schema's JSON. None if there is no choice to give, or at a cost."""
    if root.get("x-guidance") != LAYOUT or not has_only_plain_references(root):
        return None
    rules = JsonRules(lark, root)
    try:
        return rules.value(root, 0) if rules.has_choice(root, 0) else None
    except TooCostly:
        return None


class JsonRules:
    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root, self._bytes = lark, root, 0

    def has_choice(self, schema: object, depth: int) -> bool:
        if depth > MAX_DEPTH:
            return False
        self._spend(16)
        rules = self._rules(schema)
        if members := members_of(rules):
            if len(members) > 1 and members.keys() - rules.get("required", ()):
                return True
            return any(self.has_choice(each, depth + 1) for each in members.values())
        return any(self.has_choice(each, depth + 1) for each in _items(rules) or choices_of(rules))

    def value(self, schema: object, depth: int) -> str:
        if not self.has_choice(schema, depth):
            return self._whole(schema)
        lark, rules = self._lark, self._rules(schema)
        if members := members_of(rules):
            pairs = {key: self._pair(key, each, depth) for key, each in members.items()}
            inside = lark.unordered(pairs, rules.get("required", ()), '", "')
            return lark.rule(f'"{{" {inside} "}}"')
        inner = [self.value(each, depth + 1) for each in _items(rules) or choices_of(rules)]
        if _items(rules):
            return lark.rule(f'"[" ({inner[0]} (", " {inner[0]})*)? "]"')
        return lark.rule(" | ".join(inner))

    def _pair(self, key: str, schema: object, depth: int) -> str:
        opening = json.dumps(key, ensure_ascii=False) + ": "
        return f"{json.dumps(opening, ensure_ascii=False)} {self.value(schema, depth + 1)}"

    def _whole(self, schema: object) -> str:
        own = schema if isinstance(schema, dict) else {}
        needs_definitions = '"$ref"' in json.dumps(own)
        alone = own | (shared_parts(self._root) if needs_definitions else {"x-guidance": LAYOUT})
        self._spend(len(json.dumps(alone)))
        return self._lark.json(alone)

    def _rules(self, schema: object) -> Schema:
        if isinstance(schema, dict):
            schema = {key: value for key, value in schema.items() if key not in _OF_THE_ROOT}
        return resolved(schema, self._root)

    def _spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise TooCostly


def members_of(rules: Schema) -> dict[str, object]:
    """Of an object that is only a list of them."""
    match {"required": [], **rules}:
        case {
            "type": "object",
            "properties": dict(members),
            "required": list(required),
            "additionalProperties": False,
            **others,
        } if not others and len(members) <= MAX_MEMBERS:
            possible = {k: v for k, v in members.items() if v not in (False, {"enum": []})}
            if all(isinstance(key, str) and key in possible for key in required):
                return possible
    return {}


def _items(rules: Schema) -> list[object]:
    """The one schema of an array that asks for nothing else."""
    is_plain = rules.keys() == {"type", "items"} and rules["type"] == "array"
    return [rules["items"]] if is_plain and isinstance(rules["items"], dict) else []


def choices_of(rules: Schema) -> list[object]:
    match rules:
        case {"anyOf": list(choices), **others} if not others and False not in choices:
            return choices
    return []
