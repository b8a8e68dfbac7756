"""Constrained rows: schemas that invite an endless output, and outputs that were cut short."""

from collections.abc import Iterable, Iterator

from tokenspool.producer.batch.rows import Row
from tokenspool.producer.terminal import tell
from tokenspool.schemas.json_schema import Schema, subschemas

_CLOSING = {"additionalProperties", "unevaluatedProperties", "maxProperties", "propertyNames"}


def warning_of_open_schemas(rows: Iterable[Row]) -> Iterator[Row]:
    """The rows, with a warning at the first whose schema lets an object have any other key."""
    rows, checked = iter(rows), None
    for row in rows:
        schema = row.jobs[0].json_schema if row.jobs else None
        warned = schema is not None and schema != checked and warn_if_open(checked := schema)
        yield row
        if warned:
            break
    yield from rows


def warn_if_open(schema: Schema) -> bool:
    for path, each in subschemas(schema):
        if "properties" in each and not _CLOSING & each.keys():
            tell(
                f"warning: the JSON Schema allows other keys at {path}, and a model may invent "
                'them until it is cut off; add "additionalProperties": false there'
            )
            return True
    return False
