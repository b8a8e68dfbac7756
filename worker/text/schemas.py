"""A JSON Schema in the keywords that llguidance enforces, and the place of what it cannot.

Whatever fits the rewritten schema fits the original.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import llguidance

from tokenspool.schemas.json_schema import Schema, subschemas

ANNOTATIONS = {"title", "description", "examples", "default", "$comment"}
DEFINITIONS = ("$defs", "definitions")
# The search for a fault compiles parts of the schema, and gives up after this many bytes in all.
SEARCH_BYTES = 2**21

# Keywords that llguidance refuses even where they restrict nothing, and when that is.
_IDLE: dict[str, Callable[[Schema], bool]] = {
    "propertyNames": lambda s: _never(s, "object") or _allows_any_key(s["propertyNames"]),
    "uniqueItems": lambda s: _never(s, "array") or not s["uniqueItems"] or s.get("maxItems") == 1,
    "contains": lambda s: s.get("minContains") == 0 and "maxContains" not in s,
    "minContains": lambda s: "contains" not in s,
    "maxContains": lambda s: "contains" not in s,
    "dependencies": lambda s: s["dependencies"] == {},
    "dependentRequired": lambda s: s["dependentRequired"] == {},
    "dependentSchemas": lambda s: s["dependentSchemas"] == {},
    "unevaluatedProperties": lambda s: s["unevaluatedProperties"] in (True, {}),
    "unevaluatedItems": lambda s: s["unevaluatedItems"] in (True, {}),
    "if": lambda s: "then" not in s and "else" not in s,
    "then": lambda s: "if" not in s,
    "else": lambda s: "if" not in s,
    "not": lambda s: s["not"] is False,
}
_LITERAL_NAMES = re.compile(r"\^(?:([\w-]+)|\((?:\?:)?([\w|-]+)\))\$")  # ^a$ or ^(a|b)$


def enforceable(schema: Schema) -> Schema:
    root: Schema = json.loads(json.dumps(schema, allow_nan=False))
    for _, each in subschemas(root):
        for keyword, is_idle in _IDLE.items():
            if keyword in each and is_idle(each):
                del each[keyword]
        if each.get("not") in (True, {}):  # zod's `never`, which is one side of its `optional`.
            del each["not"]
            each["enum"] = []
        _rewrite_format(each)
        _rewrite_decimal(each)
        _rewrite_property_names(each, root)
        _rewrite_spent_patterns(each)
    return root


def find_fault(root: Schema) -> str:
    """The JSON Pointer of the innermost schema that llguidance refuses as it refuses the whole."""
    definitions = {name: root[name] for name in DEFINITIONS if name in root}
    found, error, budget = "#", _error(json.dumps(root)), SEARCH_BYTES
    # Definitions come first, since a reference to a faulty one fails in the same way.
    for path, each in subschemas(definitions | root):
        if path.startswith(f"{found}/"):
            text = json.dumps(each | definitions)
            if (budget := budget - len(text)) < 0:
                break
            if _error(text) == error:
                found = path
    return found


def _error(schema: str) -> str:
    matcher = llguidance.LLMatcher
    return matcher.validate_grammar(matcher.grammar_from_json_schema(schema))


def _never(schema: Schema, kind: str) -> bool:
    kinds = schema.get("type", kind)
    return kind not in (kinds if isinstance(kinds, list) else [kinds])


def _key_rules(names: Schema) -> Schema:
    """What a `propertyNames` asks of a key, beyond being the string that every key is."""
    rules = {keyword: value for keyword, value in names.items() if keyword not in ANNOTATIONS}
    return {key: value for key, value in rules.items() if (key, value) != ("type", "string")}


def _allows_any_key(names: object) -> bool:
    return names is True or (isinstance(names, dict) and not _key_rules(names))


@functools.lru_cache(maxsize=256)
def _is_enforced(format: str) -> bool:
    return not _error(json.dumps({"type": "string", "format": format}))


def _rewrite_format(schema: Schema) -> None:
    """To the standard, a format that a validator does not know is only a note."""
    format = schema.get("format")
    if isinstance(format, str) and not _is_enforced(format[:64]):
        del schema["format"]
        if version := re.fullmatch("uuid([1-8])", format):  # pydantic's, which it will check.
            digits = f"h{{8}}-h{{4}}-{version[1]}h{{3}}-[89ab]h{{3}}-h{{12}}"
            schema.setdefault("pattern", f"^{digits.replace('h', '[0-9a-f]')}$")


def _rewrite_decimal(schema: Schema) -> None:
    """pydantic's `Decimal` is a number, or a string whose pattern may look ahead. Drop that."""
    match schema.get("anyOf"):
        case [{"type": "number"} as number, {"pattern": str(pattern)}, *rest] if "(?!" in pattern:
            schema["anyOf"] = [number, *rest]


def _rewrite_property_names(schema: Schema, root: Schema) -> None:
    """A map whose keys are from a list, or match a pattern, is an object closed to the others."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict) or schema.get("properties") or schema.get("patternProperties"):
        return
    values, rules = schema.get("additionalProperties", True), _key_rules(names)
    if rules.keys() == {"$ref"}:
        rules = _key_rules(definition(root, rules["$ref"]))
    match [*rules.items()]:
        case [("enum", list(keys))] if all(isinstance(key, str) for key in keys):
            schema["properties"] = dict.fromkeys(keys, values)
        case [("const", str(key))]:
            schema["properties"] = {key: values}
        case [("pattern", str(pattern))]:
            schema["patternProperties"] = {pattern: values}
        case _:
            return
    schema["additionalProperties"] = False
    del schema["propertyNames"]


def definition(root: Schema, reference: object) -> Schema:
    """An empty schema if the reference is to anything but one of the root's definitions."""
    match str(reference).split("/"):
        case ["#", group, name] if isinstance(root.get(group), dict):
            definition = root[group].get(name)
            return definition if isinstance(definition, dict) else {}
    return {}


def _rewrite_spent_patterns(schema: Schema) -> None:
    """A key pattern that matches only keys which the schema names has no further key to offer.

    llguidance would still allow the comma before one, and then have no way on.
    """
    match {"properties": {}, "required": [], **schema}:
        case {
            "patternProperties": dict(patterns),
            "additionalProperties": False,
            "properties": dict(properties),
            "required": list(required),
        }:
            for pattern in [*patterns]:
                literal = _LITERAL_NAMES.fullmatch(pattern)
                keys: list[Any] = (literal[1] or literal[2]).split("|") if literal else []
                if keys and all(key in properties or key in required for key in keys):
                    values = patterns.pop(pattern)
                    for key in keys:
                        properties[key] = {"allOf": [properties.get(key, True), values]}
                    schema["properties"] = properties
