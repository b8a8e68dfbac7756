"""JSON Schemas as data: the schemas inside one, and the schema of a pydantic class."""

import functools
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import DecimalSchema

from tokenspool.schemas.errors import first_line

Schema = dict[str, Any]

# Keywords whose value is a schema or a list of schemas,
_HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
# and those whose value maps names to schemas. The value of any other keyword is only data.
_NAME_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


def subschemas(schema: object, path: str = "#") -> Iterator[tuple[str, Schema]]:
    """The schema and all those inside it, outermost first, each with its JSON Pointer.

    The caller may change a schema when it gets it. The walk goes on in the changed one.
    """
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from subschemas(each, f"{path}/{index}")
    elif isinstance(schema, dict):
        yield path, schema
        for keyword, value in schema.items():
            if keyword in _HOLD_SCHEMAS:
                yield from subschemas(value, f"{path}/{keyword}")
            elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
                for name, each in value.items():
                    escaped = str(name).replace("~", "~0").replace("/", "~1")
                    yield from subschemas(each, f"{path}/{keyword}/{escaped}")


class _DecimalsAsNumbers(GenerateJsonSchema):
    def decimal_schema(self, schema: DecimalSchema) -> Schema:
        """Since version 2.14 pydantic allows any string for one, and then cannot parse it."""
        match described := super().decimal_schema(schema):
            case {"anyOf": [dict(number), {"type": "string", **rules}]} if not rules:
                return number
        return described


@functools.lru_cache(maxsize=64)  # pydantic takes far longer over it than over the rest of a job.
def schema_of(model: type[BaseModel]) -> Schema:
    """With its objects closed to other keys, or a model might invent keys until it is cut off.

    A `dict` field stays open, and so does a class that says `extra="allow"`.
    """
    try:
        schema = model.model_json_schema(schema_generator=_DecimalsAsNumbers)
    except PydanticUserError as error:
        message = f'"json_schema": {model.__name__} has no JSON Schema: {first_line(error)}'
        raise ValueError(message) from None
    for _, each in subschemas(schema):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema
