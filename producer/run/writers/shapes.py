"""The type of a column, from a JSON Schema or from the column's values.

A shape is one of:

    None                 nothing is known yet, as when every value is null
    "string" and so on   a single value; "json" is any value, kept as JSON text
    [shape]              a list
    {name: shape}        a struct
    Map(shape)           any keys, whose values have one shape
    Vector(size)         float32s; if the size is None, rows differ in it
"""

import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from tokenspool.schemas.json_schema import Schema

Shape = Any

# Past these a value is kept as JSON text. Parquet stores a column for each field at each depth.
MAX_FIELDS = 256
MAX_DEPTH = 16
MAX_SCHEMA_NODES = 5000  # References can make a short schema unfold without end.

_SINGLE = {str: "string", bool: "boolean", float: "number", bytes: "binary"}
# "long" is an integer that a float would round.
_WIDER = {frozenset({"integer", "number"}): "number", frozenset({"integer", "long"}): "long"}


@dataclass(frozen=True, slots=True)
class Map:
    values: Shape


@dataclass(frozen=True, slots=True)
class Vector:
    size: int | None
    has_nulls: bool = False


def merge(one: Shape, other: Shape) -> Shape:
    """The narrowest shape that holds the values of both."""
    if one is None or other is None or one == other:
        return other if one is None else one
    match one, other:
        case str(), str():
            return _WIDER.get(frozenset({one, other}), "json")
        case [item], [other_item]:
            return [merge(item, other_item)]
        case Map(values), Map(other_values):
            return Map(merge(values, other_values))
        case Vector(), Vector():
            return Vector(None)
        case dict(), dict() if len(one | other) <= MAX_FIELDS:
            return {name: merge(one.get(name), other.get(name)) for name in one | other}
    return "json"


def shape_of_value(value: Any, depth: int = 0) -> Shape:
    if type(value) is int:
        return "integer" if abs(value) <= 2**53 else "long" if abs(value) < 2**63 else "json"
    if value is None or type(value) in _SINGLE:
        return _SINGLE.get(type(value))
    if depth < MAX_DEPTH and isinstance(value, list):
        return [_merge_all(shape_of_value(item, depth + 1) for item in value)]
    if depth < MAX_DEPTH and len(value) <= MAX_FIELDS:
        return {name: shape_of_value(item, depth + 1) for name, item in value.items()}
    return "json"


def shape_of_schema(schema: Schema) -> Shape:
    return _SchemaReader(schema).shape(schema, ())


def holds(shape: Shape, value: Any) -> bool:
    """Whether a column of this shape can store the value."""
    if value is None or shape in ("string", "json", {}, None):  # Any value can be kept as text.
        return True
    match shape, value:
        case "integer" | "long", int() | float():
            return bool(value % 1 == 0 and -(2**63) <= value < 2**63)
        case "number", int() | float():
            return bool(abs(value) <= sys.float_info.max)
        case [item], list():
            return all(holds(item, each) for each in value)
        case Map(values), dict():
            return all(holds(values, each) for each in value.values())
        case dict(), dict():
            return all(holds(shape.get(name), each) for name, each in value.items())
    return bool(shape == _SINGLE.get(type(value)))


def _merge_all(shapes: Iterable[Shape]) -> Shape:
    return functools.reduce(merge, shapes, None)


class _SchemaReader:
    """A schema may be malformed: its rows have then failed, and their table is still written."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._nodes = 0

    def shape(self, schema: object, outer: tuple[object, ...]) -> Shape:
        """`outer` holds the schemas around this one. Among them, it would contain itself."""
        self._nodes += 1
        if not isinstance(schema, dict) or any(schema is each for each in outer):
            return "json"
        if self._nodes > MAX_SCHEMA_NODES or len(outer) > 2 * MAX_DEPTH:
            return "json"
        outer = (*outer, schema)
        if values := [schema["const"]] if "const" in schema else _listed(schema.get("enum")):
            return _merge_all(map(shape_of_value, values))
        # A value satisfies all of these at once, so one that says nothing can be left out.
        parts = [self._own_shape(schema, outer), self.shape(self._target(schema), outer)]
        parts += [self.shape(each, outer) for each in _listed(schema.get("allOf"))]
        for keyword in ("anyOf", "oneOf"):
            if choices := _listed(schema.get(keyword)):
                parts.append(_merge_all(self.shape(each, outer) for each in choices))
        telling = [part for part in parts if part != "json"]
        return _merge_all(telling) if telling else "json"

    def _own_shape(self, schema: Schema, outer: tuple[object, ...]) -> Shape:
        implied = "object" if "properties" in schema else "array" if "items" in schema else "any"
        kinds = _listed(schema.get("type")) or [schema.get("type", implied)]
        return _merge_all(self._of_kind(kind, schema, outer) for kind in kinds)

    def _of_kind(self, kind: object, schema: Schema, outer: tuple[object, ...]) -> Shape:
        if kind == "object":
            return self._object(schema, outer)
        if kind == "array":
            return self._array(schema, outer)
        if kind == "null":
            return None
        return kind if kind in ("string", "integer", "number", "boolean") else "json"

    def _object(self, schema: Schema, outer: tuple[object, ...]) -> Shape:
        properties, others = schema.get("properties"), schema.get("additionalProperties")
        if "patternProperties" in schema:
            return "json"
        if isinstance(others, dict) and others:
            return "json" if properties else Map(self.shape(others, outer))
        if isinstance(properties, dict) and 0 < len(properties) <= MAX_FIELDS:
            return {name: self.shape(each, outer) for name, each in properties.items()}
        return "json"

    def _array(self, schema: Schema, outer: tuple[object, ...]) -> Shape:
        items = [self.shape(each, outer) for each in _listed(schema.get("prefixItems"))]
        if schema.get("items") is not False and schema.get("maxItems") != len(items):
            items.append(self.shape(schema.get("items"), outer))
        return [_merge_all(items)]

    def _target(self, schema: Schema) -> object:
        """What `$ref` points to, within the same schema."""
        reference = schema.get("$ref")
        if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
            return None
        target: object = self._root
        for step in reference.split("/")[1:]:
            name = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        return target


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
