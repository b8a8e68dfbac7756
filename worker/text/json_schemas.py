"""A JSON Schema in the keywords that llguidance enforces.

What it cannot enforce is left out, so an output may fit the rewritten schema and not the original.
validation.py catches that when the output is whole.
"""

import copy
import functools
import json
import re
from typing import Any

import llguidance

from tokenspool.schemas.formats import FIRST_FORMAT
from tokenspool.schemas.json_schema import Schema, subschemas

ANNOTATIONS = {"title", "description", "examples", "default", "$comment"}
DEFINITIONS = ("$defs", "definitions")
MAX_REFERENCES = 16  # Followed one after another. They may form a circle.
# The search for faults compiles parts of the schema, and gives up after this many bytes in all.
SEARCH_BYTES = 2**23

# llguidance's options. A schema's own `x-guidance` overrides them.
LAYOUT = {
    "whitespace_flexible": False,  # Given free whitespace, a small model may write nothing else.
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,  # Skip the keywords that it lacks, and read `oneOf` as `anyOf`.
    # Otherwise \u may be followed only by a control character's code, so a model that sets out to
    # write "m\u00b3" is forced into "m\u0003".
    "json_allow_general_unicode_escapes": True,
}
_LITERAL_NAMES = re.compile(r"\^(?:([\w-]+)|\((?:\?:)?([\w|-]+)\))\$")  # ^a$ or ^(a|b)$


def enforceable(schema: Schema, format: int) -> Schema:
    root: Schema = json.loads(json.dumps(schema, allow_nan=False))
    for _, each in subschemas(root):
        if each.get("not") in (True, {}):  # zod's `never`, which is one side of its `optional`.
            del each["not"]
            each["enum"] = []
        _rewrite_format(each)
        _rewrite_decimal(each)
        _rewrite_property_names(each, root)
        _rewrite_spent_patterns(each)
    layout = LAYOUT | {"json_allow_general_unicode_escapes": format != FIRST_FORMAT}
    return root | {"x-guidance": layout | root.get("x-guidance", {})}


def grammar_error(schema: Schema) -> str:
    """Why llguidance refuses it. Empty if it does not."""
    matcher = llguidance.LLMatcher
    return matcher.validate_grammar(matcher.grammar_from_json_schema(json.dumps(schema)))


def loosened(root: Schema) -> Schema:
    """Less each part that llguidance refuses. If the fault is not in a part, it stays."""
    root, search = copy.deepcopy(root), FaultSearch()
    while error := search.error_of(root):
        _, faulty = search.innermost(root, error)
        if faulty is not root and error.startswith("Unsatisfiable") and faulty != {"enum": []}:
            simpler: Schema = {"enum": []}
        elif patterns := faulty.keys() & {"pattern", "patternProperties"}:
            gone = patterns | ({"additionalProperties"} if patterns != {"pattern"} else set())
            simpler = {key: value for key, value in faulty.items() if key not in gone}
        elif faulty is root or faulty in ({}, {"enum": []}):
            break
        else:
            has_more = "type" in faulty and len(faulty) > 1
            simpler = {"type": faulty["type"]} if has_more else {}
        faulty.clear()
        faulty.update(simpler)
    return root


class FaultSearch:
    def __init__(self) -> None:
        self._budget = SEARCH_BYTES

    def error_of(self, schema: Schema) -> str:
        """Empty once the search has cost too much."""
        if self._budget < 0:
            return ""
        self._budget -= len(json.dumps(schema))
        return grammar_error(schema)

    def innermost(self, root: Schema, error: str) -> tuple[str, Schema]:
        """The innermost schema that llguidance refuses as it does the whole, with its place."""
        shared, cause = shared_parts(root), error.partition("\n")[0]
        place, faulty = "#", root
        # Definitions come first, since a reference to a faulty one fails in the same way.
        for path, each in subschemas(shared | root):
            is_inside = path.startswith(f"{place}/")
            if is_inside and self.error_of(each | shared).partition("\n")[0] == cause:
                place, faulty = path, each
        return place, faulty


def shared_parts(root: Schema) -> Schema:
    """What a part of the schema needs beside it, to be compiled alone."""
    return {name: root[name] for name in (*DEFINITIONS, "x-guidance") if name in root}


def has_only_plain_references(root: Schema) -> bool:
    """Any other would point elsewhere, once a part is taken out of the schema."""
    references = (str(each["$ref"]) for _, each in subschemas(root) if "$ref" in each)
    return all(each.startswith(("#/$defs/", "#/definitions/")) for each in references)


def resolved(schema: object, root: Schema) -> Schema:
    """Without its annotations, and if it is only a reference, what it refers to."""
    for _ in range(MAX_REFERENCES):
        if not isinstance(schema, dict):
            break
        rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if rules.keys() != {"$ref"} or not (schema := definition(root, rules["$ref"])):
            return rules
    return {}


def _key_rules(names: Schema) -> Schema:
    """What a `propertyNames` asks of a key, beyond being the string that every key is."""
    rules = {keyword: value for keyword, value in names.items() if keyword not in ANNOTATIONS}
    return {key: value for key, value in rules.items() if (key, value) != ("type", "string")}


@functools.lru_cache(maxsize=256)
def _is_enforced(format: str) -> bool:
    return not grammar_error({"type": "string", "format": format})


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
