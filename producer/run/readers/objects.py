"""Inputs that are Python objects: data frames, Arrow tables, and any iterable of dicts."""

import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgpack
from pydantic import BaseModel

from tokenspool.producer.run.readers.cells import plain
from tokenspool.producer.run.readers.record import Cells, ColumnCheck, Input, Record
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.json_schema import schema_of

NAME = "the input"


class SpooledRows:
    """An iterable may be too large to hold, and good for one reading only, so it goes to a file."""

    name = NAME
    cells: Cells = "binary"
    columns = None

    def __init__(self, rows: Iterable[Any], file: IO[bytes]) -> None:
        self._file = file
        # `default` is for integers past 64 bits. A lone surrogate fails its own row, later.
        packer = msgpack.Packer(default=str, unicode_errors="surrogatepass")
        for row in rows:
            file.write(packer.pack(_plain_row(row)))

    def records(self, check: ColumnCheck) -> Generator[Record, None, None]:
        self._file.seek(0)
        rows = msgpack.Unpacker(self._file, unicode_errors="surrogatepass", max_buffer_size=0)
        for number, row in enumerate(rows, 1):
            yield Record(f"row {number}", row)

    def holds(self, path: Path) -> bool:
        return False


@contextmanager
def open_objects(rows: Any) -> Iterator[Input]:
    if table := _as_arrow(rows):
        yield table
        return
    if _is_from("pandas", rows):
        rows = rows.to_dict("records")
    elif _is_from("polars", rows):
        rows = rows.iter_rows(named=True)
    elif isinstance(rows, Mapping | BaseModel) or not isinstance(rows, Iterable):
        kinds = "a path, an iterable of dicts, a DataFrame or an Arrow table"
        raise SetupError(f"the rows should be {kinds}, not {type(rows).__name__}")
    with tempfile.TemporaryFile() as file:
        yield SpooledRows(rows, file)


def _is_from(library: str, rows: object) -> bool:
    """Whether this is that library's DataFrame, without importing the library."""
    classes = type(rows).__mro__
    return any(c.__name__ == "DataFrame" and c.__module__.split(".")[0] == library for c in classes)


def _as_arrow(rows: Any) -> Input | None:
    """A table keeps its column types by way of Arrow. Without that, a frame is read as dicts."""
    is_pandas = _is_from("pandas", rows)
    if is_pandas and not rows.columns.is_unique:
        twice = rows.columns[rows.columns.duplicated()][0]
        raise SetupError(f"{NAME}: two columns are named {twice!r}")
    if not (is_pandas or hasattr(rows, "__arrow_c_stream__")):
        return None
    # Arrow refuses a column of mixed objects, such as numbers among text, and a Series.
    with suppress(ImportError, TypeError, ValueError, NotImplementedError, OverflowError):
        import pyarrow

        from tokenspool.producer.run.readers.arrow_input import table_input

        table = rows.to_arrow() if _is_from("polars", rows) else pyarrow.table(rows)
        return table_input(table, NAME)
    return None


def _plain_row(row: Any) -> Any:
    if isinstance(row, BaseModel):
        row = row.model_dump(exclude_unset=True)
    elif isinstance(row, Mapping):
        schema = row.get("json_schema")
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            row = {**row, "json_schema": schema_of(schema)}
    return plain(row)
