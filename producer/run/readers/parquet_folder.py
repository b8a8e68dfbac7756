"""A folder of Parquet files as one table, as Spark, DuckDB, pandas and Polars write them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from tokenspool.producer.run.readers.arrow_input import (
    ArrowInput,
    Batches,
    parquet_batches,
    parquet_schema,
    readable,
)
from tokenspool.producer.run.readers.unchanged import Checksums
from tokenspool.schemas.errors import SetupError, first_line

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # Only as a number is written, so `007` is text.
_NOT_DATA = (".journal", ".md")


@dataclass(frozen=True, slots=True)
class _Part:
    path: Path
    name: str  # Within the folder.
    partition: dict[str, str | None]  # From the folders on its path that are named `key=value`.
    checksums: Checksums
    schema: pa.Schema


def folder_input(folder: Path) -> ArrowInput:
    with readable(str(folder)):
        parts = [_part(folder, path) for path in sorted(_files(folder), key=_natural_order)]
    if not parts:
        raise SetupError(f"{folder} is a folder with no Parquet file in it")
    schema = _schema(parts)

    def batches() -> Batches:
        for part in parts:
            with readable(str(part.path)), part.path.open("rb") as file:
                for batch in parquet_batches(part.checksums.reader(file), str(part.path)):
                    columns = [_column(batch, field, part) for field in schema]
                    yield part.name, pa.RecordBatch.from_arrays(columns, schema=schema)

    def holds(path: Path) -> bool:
        return path.resolve().is_relative_to(folder.resolve())

    return ArrowInput(str(folder), schema, batches, holds)


def _files(folder: Path) -> Iterator[Path]:
    """By Hadoop's custom, a name that starts with `.` or `_` is not data."""
    for path in folder.iterdir():
        if path.name == "_delta_log":
            raise SetupError(
                f"{folder} is a Delta table, whose files hold deleted rows too; export it first"
            )
        if path.name.startswith(".") or (path.name.startswith("_") and "=" not in path.name):
            continue
        if path.is_dir():
            yield from _files(path)
        elif path.suffix not in _NOT_DATA:
            yield path


def _natural_order(path: Path) -> list[str | int]:
    """part-2 comes before part-10."""
    pieces = re.split("([0-9]+)", str(path))
    return [*(int(piece) if index % 2 else piece for index, piece in enumerate(pieces)), str(path)]


def _part(folder: Path, path: Path) -> _Part:
    name = path.relative_to(folder)
    pairs = [each.split("=", 1) for each in name.parent.parts if "=" in each]
    partition = {
        unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs
    }
    with readable(str(path)), path.open("rb") as file:
        checksums = Checksums(file, str(path))
        schema = parquet_schema(checksums.reader(file), str(path))
    return _Part(path, str(name), partition, checksums, schema)


def _schema(parts: list[_Part]) -> pa.Schema:
    """Every file's columns, and then those of the partitions."""
    schema = pa.schema([])
    for part in parts:
        try:
            schema = pa.unify_schemas([schema, part.schema], promote_options="permissive")
        except pa.ArrowException as error:
            cause = first_line(error)
            raise SetupError(f"{part.path} does not match the files before it: {cause}") from None
    fields = [field.with_nullable(True) for field in schema]
    for key in dict.fromkeys(key for part in parts for key in part.partition):
        if key not in schema.names:
            values = [value for part in parts if (value := part.partition.get(key)) is not None]
            is_integer = values and all(map(_INTEGER.fullmatch, values))
            fields.append(pa.field(key, pa.int64() if is_integer else pa.string()))
    return pa.schema(fields)


def _column(batch: pa.RecordBatch, field: pa.Field, part: _Part) -> pa.Array:
    if field.name in batch.schema.names:
        return batch[field.name].cast(field.type)
    if (value := part.partition.get(field.name)) is None:
        return pa.nulls(batch.num_rows, field.type)
    return pa.array([value] * batch.num_rows).cast(field.type)
