"""Qwen's XML form of a call, in which a string has no quotes and only the schema tells types apart.

<function=get_weather>
<parameter=city>
Paris
</parameter>
</function>
"""

import json
import re
from contextlib import suppress
from typing import Any

from tokenspool.schemas.json_schema import Schema
from tokenspool.worker.text.replies.calls import (
    Call,
    Functions,
    Groups,
    in_json_string,
    json_at,
    json_object,
)
from tokenspool.worker.text.schemas import ANNOTATIONS, definition

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_OPENING = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
_CLOSING = re.compile(r"\s*</parameter>")
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As chat templates print them.
_TYPE_BY_START = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean"}
_TYPE_BY_START["n"] = "null"
MAX_REFERENCES = 16  # Followed one after another. They may form a circle.


def read_xml(groups: Groups, body: str, functions: Functions) -> list[Call]:
    if not (match := _FUNCTION.fullmatch(body)):
        raise ValueError("not one function")
    name, rest = match.groups()
    if rest.lstrip().startswith("{"):  # A grammar asks for this if parameters cannot be listed.
        return [Call(name, json_object(rest))]
    root = functions[name].parameters if name in functions else {}
    members, at, end = {}, 0, len(rest.rstrip())
    while at < end:
        if not (opening := _OPENING.match(rest, at)) or opening[1] in members:
            raise ValueError("not a new parameter")
        members[opening[1]], at = _value(rest, opening.end(), parameter(root, opening[1]), root)
    pairs = (f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in members.items())
    return [Call(name, "{" + ", ".join(pairs) + "}")]


def in_parameter(body: str) -> bool:
    unclosed = body.rfind("<parameter=") > body.rfind("</parameter>")
    return in_json_string(body) or (unclosed and not body.rstrip().endswith("</function>"))


def parameter(root: Schema, name: str) -> Schema:
    properties = resolved(root, root).get("properties")
    return resolved(properties.get(name) if isinstance(properties, dict) else {}, root)


def resolved(schema: object, root: Schema) -> Schema:
    """Without its annotations, and if it is only a reference, what it refers to."""
    for _ in range(MAX_REFERENCES):
        if not isinstance(schema, dict):
            break
        rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if rules.keys() != {"$ref"} or not (schema := definition(root, rules["$ref"])):
            return rules
    return {}


def unquoted(schema: Schema, root: Schema) -> tuple[Schema, bool] | None:
    """If the value is a plain string or one of a list: that schema, and whether null is allowed.

    A grammar writes such a value bare. It writes any other as JSON, a string with its quotes.
    """
    nullable = False
    match schema:
        case {"anyOf": [one, {"type": "null"}] | [{"type": "null"}, one], **others} if not others:
            schema, nullable = resolved(one, root), True
        case {"type": ["string", "null"] | ["null", "string"]} if "enum" not in schema:
            schema, nullable = schema | {"type": "string"}, "const" not in schema
    if schema.keys() - {"type"} in ({"enum"}, {"const"}):
        words = schema["enum"] if "enum" in schema else [schema["const"]]
        fits = schema.get("type", "string") == "string" and isinstance(words, list) and words
        if fits and all(isinstance(each, str) and "</" not in each for each in words):
            return {"enum": words}, nullable
    elif schema.get("type") == "string" and schema.keys() <= {"type", "minLength", "maxLength"}:
        return schema, nullable
    return None


def as_json(text: str, schema: Schema, root: Schema) -> str:
    """A value that was written without saying its type, as JSON of a type that `schema` allows."""
    word = _PYTHON.get(text.strip(), text.strip())
    if bare := unquoted(schema, root):
        if bare[1] and word == "null" and text not in bare[0].get("enum", ()):
            return word
    else:
        with suppress(ValueError):
            if json_at(word)[0] == word and _allows(schema, word, root):
                return word
    return json.dumps(text, ensure_ascii=False)


def _value(text: str, start: int, schema: Schema, root: Schema) -> tuple[str, int]:
    """As JSON, with where its parameter ends."""
    end = text.index("</parameter>", start)
    if not unquoted(schema, root):
        with suppress(ValueError):  # A string in JSON may hold that very tag.
            if closing := _CLOSING.match(text, json_at(text, start)[1]):
                end = closing.end() - len("</parameter>")
    return as_json(text[start:end].removesuffix("\n"), schema, root), end + len("</parameter>")


def _allows(schema: Schema, value: str, root: Schema, depth: int = 4) -> bool:
    """Whether the schema allows the type of this JSON value."""
    choices: Any = schema.get("anyOf") or schema.get("oneOf")
    if "type" not in schema and isinstance(choices, list) and depth:
        return any(_allows(resolved(each, root), value, root, depth - 1) for each in choices)
    kind = _TYPE_BY_START.get(value[0], "number")
    kinds = schema.get("type", kind)
    kinds = kinds if isinstance(kinds, list) else [kinds]
    return kind in kinds or (kind == "number" and "integer" in kinds)
