"""Results as Parquet."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from tokenspool.producer.run.readers.arrow_input import BATCH_ROWS, ArrowInput
from tokenspool.producer.run.readers.record import ColumnCheck, Input
from tokenspool.producer.run.writers.columns import input_shapes, result_names
from tokenspool.producer.run.writers.shapes import Map, Shape, Vector
from tokenspool.producer.terminal import json_text
from tokenspool.schemas.chunk import floats_of
from tokenspool.schemas.errors import SetupError, first_line

VERSION = 1  # Of the columns' names and types. It is in the file's metadata.
# A row group is held in memory until it has this many rows or bytes.
GROUP_ROWS, GROUP_BYTES = 16_384, 16 * 2**20
# An older pyarrow can neither write nor read a list of a fixed size that is null.
_HAS_NULL_VECTORS = int(pa.__version__.partition(".")[0]) >= 26

_TYPES = {
    "integer": pa.int64(),
    "long": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "binary": pa.binary(),
}


def check_storable(source: Input) -> None:
    """A table in memory may have a type that Parquet lacks. Say so before the run, not after."""
    for field in source.schema if isinstance(source, ArrowInput) else ():
        try:
            pyarrow.parquet.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
        except pa.ArrowException as error:
            cause = first_line(error)
            raise SetupError(f"Parquet cannot hold column {field.name!r}: {cause}") from None


def write_parquet(
    file: IO[bytes],
    source: Input,
    check: ColumnCheck,
    results: Iterator[Mapping[str, Any]],
    shapes: dict[str, Shape],
    prefix: str,
    provenance: dict[str, str],
) -> None:
    inputs, batches = _input_batches(source, check)
    if getattr(shapes.get("embedding"), "has_nulls", False) and not _HAS_NULL_VECTORS:
        shapes = shapes | {"embedding": Vector(None)}
    names = result_names(shapes, inputs.names, prefix)
    fields = [*inputs, *map(pa.field, names, map(_arrow_type, shapes.values()))]
    # pandas keeps its index and its own types there. What others keep would not fit new columns.
    kept = {key: value for key, value in (inputs.metadata or {}).items() if key == b"pandas"}
    own = {"table": str(VERSION), **provenance}
    schema = pa.schema(fields, kept | {f"tokenspool_{k}": _utf8(v) for k, v in own.items()})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        group, rows, size = [], 0, 0
        for count, columns in batches:
            answers = list(itertools.islice(results, count))
            group.append(pa.record_batch(columns + _arrays(answers, shapes), schema=schema))
            rows, size = rows + count, size + group[-1].nbytes
            if rows >= GROUP_ROWS or size >= GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, rows, size = [], 0, 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _input_batches(
    source: Input, check: ColumnCheck
) -> tuple[pa.Schema, Iterator[tuple[int, list[pa.Array]]]]:
    """The input's schema, and its columns a few rows at a time, each after the count of rows."""
    if isinstance(source, ArrowInput):
        return source.schema, ((batch.num_rows, batch.columns) for _, batch in source.batches())
    shapes = input_shapes(source, check)

    def batches() -> Iterator[tuple[int, list[pa.Array]]]:
        rows = (
            each.value if isinstance(each.value, dict) else {} for each in source.records(check)
        )
        while batch := list(itertools.islice(rows, BATCH_ROWS)):
            yield len(batch), _arrays(batch, shapes)

    return pa.schema(_fields(shapes)), batches()


def _fields(shapes: dict[str, Shape]) -> list[pa.Field]:
    return [pa.field(_utf8(name), _arrow_type(shape)) for name, shape in shapes.items()]


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, Vector):
        return pa.list_(pa.float32(), shape.size or -1)
    if isinstance(shape, Map):
        return pa.map_(pa.string(), _arrow_type(shape.values))
    if isinstance(shape, dict):  # Parquet has no struct without fields, so that is JSON text.
        return pa.struct(_fields(shape)) if shape else pa.string()
    return _TYPES.get(shape, pa.string())


def _utf8(text: str) -> str:
    """JSON can spell half of a surrogate pair, and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _arrays(rows: list[Any], shapes: dict[str, Shape]) -> list[pa.Array]:
    return [_array([row.get(name) for row in rows], shape) for name, shape in shapes.items()]


def _array(values: list[Any], shape: Shape) -> pa.Array:
    if not (isinstance(shape, Vector) and shape.size):
        return pa.array([_fit(value, shape) for value in values], _arrow_type(shape))
    data = pa.py_buffer(b"".join(vector or bytes(4 * shape.size) for vector in values))
    floats = pa.Array.from_buffers(pa.float32(), len(values) * shape.size, [None, data])
    missing = pa.array([vector is None for vector in values])
    return pa.FixedSizeListArray.from_arrays(floats, shape.size, mask=missing)


def _fit(value: Any, shape: Shape) -> Any:
    """`value` as pyarrow takes it for a column of this shape, which `holds` it."""
    if value is None or (type(value) is float and not math.isfinite(value)):
        return None
    match shape, value:
        case "string", str():
            return _utf8(value)
        case Vector(), _:
            return floats_of(value)
        case "boolean" | "binary", _:
            return value
        case "integer" | "long", _:
            # Only a seed can be larger, and it is the same seed less 2^64.
            return int(value) if value < 2**63 else value - 2**64
        case "number", _:
            return float(value)
        case [item], list():
            return [_fit(each, item) for each in value]
        case Map(values), dict():
            return [(_utf8(key), _fit(each, values)) for key, each in value.items()]
        case dict(), dict() if shape:
            return tuple(_fit(value.get(name), field) for name, field in shape.items())
        case dict(), list() if shape:  # A token's alternative.
            return tuple(map(_fit, value, shape.values()))
    return json_text(value)
