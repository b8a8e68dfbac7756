"""Qwen's XML form of a call, in which a string has no quotes and only the schema tells types apart.

<function=get_weather>
<parameter=city>
Paris
</parameter>
</function>
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from tokenspool.schemas.json_schema import Schema
from tokenspool.worker.text.json_schemas import resolved
from tokenspool.worker.text.replies.calls import (
    Call,
    Functions,
    Groups,
    InJsonString,
    json_at,
    json_object,
)

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
OPENING = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
CLOSING = re.compile(r"\s*+(</parameter>)")
_ENDING = re.compile(
    r"(</parameter>(?=\s*+(?:<parameter=|\Z))|(?<=\n)(?=<parameter=(?P<next>[^>\n]{1,256})>)|\Z)"
)
# Chat templates print earlier calls as Python would, and models follow them.
_WORDS = {"true": "true", "false": "false", "none": "null", "null": "null"}
_TYPE_BY_START = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean"}
_TYPE_BY_START["n"] = "null"
MAX_PYTHON_CHARACTERS = 2**16


def read_xml(groups: Groups, body: str, functions: Functions) -> list[Call]:
    if not (match := _FUNCTION.fullmatch(body)):
        raise ValueError("not one function")
    name, rest = match.groups()
    if rest.lstrip().startswith("{"):  # A grammar asks for this if parameters cannot be listed.
        return [Call(name, json_object(rest))]
    root = functions[name].parameters if name in functions else {}
    members, at, end = {}, 0, len(rest.rstrip())
    while at < end:
        if not (opening := OPENING.match(rest, at)) or opening[1] in members:
            raise ValueError("not a new parameter")
        members[opening[1]], at = read_value(rest, opening.end(), opening[1], root)
    pairs = (f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in members.items())
    return [Call(name, "{" + ", ".join(pairs) + "}")]


class InValue(NamedTuple):
    """Whether a call so far ends inside a value, where a closing marker would be only text."""

    inside: bool = False
    line: InJsonString = InJsonString()  # Of the last line. Only a value in JSON has strings.

    def after(self, text: str) -> "InValue":
        _, newline, last = text.rpartition("\n")
        line = (InJsonString() if newline else self.line).after(last)
        ending = text.rstrip()
        if ending.endswith("</function>"):
            is_closed = ending.removesuffix("</function>").rstrip().endswith("</parameter>")
            return InValue(line.inside and not is_closed, line)
        if ending.endswith("</parameter>"):
            return InValue(line.inside, line)
        return InValue(self.inside or line.inside or "<parameter=" in text, line)


def parameter(root: Schema, name: str) -> Schema:
    properties = resolved(root, root).get("properties")
    return resolved(properties.get(name) if isinstance(properties, dict) else {}, root)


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
    word = text.strip()
    if bare := unquoted(schema, root):
        if bare[1] and word in ("null", "None") and text not in bare[0].get("enum", ()):
            return "null"
    elif (value := _typed(word)) and _allows(schema, value, root):
        return value
    return json.dumps(text, ensure_ascii=False)


def _typed(word: str) -> str | None:
    """The JSON that the text spells, in JSON's notation or in Python's."""
    with suppress(ValueError):
        value, end = json_at(word)
        if end == len(word):
            return value
    if word.startswith(("[", "{")) and len(word) <= MAX_PYTHON_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError):
            return json.dumps(ast.literal_eval(word), ensure_ascii=False, allow_nan=False)
    return _WORDS.get(word.lower())


def read_value(text: str, start: int, name: str, root: Schema) -> tuple[str, int]:
    """As JSON, with where its parameter ends."""
    schema, end = parameter(root, name), None
    if not unquoted(schema, root):
        with suppress(ValueError):  # A string in JSON may hold any tag.
            end = CLOSING.match(text, json_at(text, start)[1])
    end = end or _end_of_bare_value(text, start, name, root)
    return as_json(text[start : end.start(1)].removesuffix("\n"), schema, root), end.end()


def _end_of_bare_value(text: str, start: int, name: str, root: Schema) -> re.Match[str]:
    """A closing tag, if no more of the value follows. A model may also leave the tag out, and go
    on to another of the function's parameters, or to its end."""
    names = resolved(root, root).get("properties")
    others = {*names} - {name} if isinstance(names, dict) else set()
    endings = _ENDING.finditer(text, start)
    return next(each for each in endings if each["next"] is None or each["next"] in others)


def _allows(schema: Schema, value: str, root: Schema, depth: int = 4) -> bool:
    """Whether the schema allows the type of this JSON value."""
    choices: Any = schema.get("anyOf") or schema.get("oneOf")
    if "type" not in schema and isinstance(choices, list) and depth:
        return any(_allows(resolved(each, root), value, root, depth - 1) for each in choices)
    kind = _TYPE_BY_START.get(value[0], "number")
    kinds = schema.get("type", kind)
    kinds = kinds if isinstance(kinds, list) else [kinds]
    return kind in kinds or (kind == "number" and "integer" in kinds)
