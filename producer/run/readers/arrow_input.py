"""Records from typed columns: a Parquet file, a folder of them, or a table in memory."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet

from tokenspool.producer.run.readers.arrow_cells import column_cells
from tokenspool.producer.run.readers.record import Cells, ColumnCheck, Record, repeated
from tokenspool.schemas.errors import SetupError, first_line

# Few, since a row may be large: nothing in a Parquet file says how large before it is read.
BATCH_ROWS = 64

# Batches of one schema, each after the name of its file within the input, if that has several.
Batches = Iterable[tuple[str, pa.RecordBatch]]


@dataclass(slots=True)
class ArrowInput:
    name: str
    schema: pa.Schema
    batches: Callable[[], Batches]
    holds: Callable[[Path], bool] = lambda path: False
    cells: Cells = "arrow"

    def __post_init__(self) -> None:
        if (column := repeated(self.schema.names)) is not None:
            raise SetupError(f"{self.name}: two columns are named {column!r}")

    @property
    def columns(self) -> list[str]:
        return list(self.schema.names)

    def records(self, check: ColumnCheck) -> Generator[Record, None, None]:
        names, number, last_file = self.schema.names, 0, ""
        for file, batch in self.batches():
            if file != last_file:
                number, last_file = 0, file
            columns = [column_cells(column) for column in batch.columns]
            for index in range(batch.num_rows):
                number += 1
                cells = {name: column[index] for name, column in zip(names, columns, strict=True)}
                yield Record(f"{file} row {number}".lstrip(), cells)


def table_input(table: pa.Table, name: str) -> ArrowInput:
    def batches() -> Batches:
        return (("", batch) for batch in table.to_reader(BATCH_ROWS))

    return ArrowInput(name, table.schema, batches)


def parquet_input(
    opened: Callable[[], IO[bytes]], name: str, holds: Callable[[Path], bool]
) -> ArrowInput:
    def batches() -> Batches:
        return (("", batch) for batch in parquet_batches(opened(), name))

    return ArrowInput(name, parquet_schema(opened(), name), batches, holds)


def parquet_schema(file: IO[bytes], name: str) -> pa.Schema:
    with readable(name):
        return _open(file).schema_arrow


def parquet_batches(file: IO[bytes], name: str) -> Iterator[pa.RecordBatch]:
    with readable(name):
        parquet = _open(file)
        # One reader for all the groups would keep some memory for each that it has passed.
        for group in range(parquet.num_row_groups):
            yield from parquet.iter_batches(BATCH_ROWS, [group], use_threads=False)


@contextmanager
def readable(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, EOFError) as error:
        raise SetupError(f"cannot read {name}: {first_line(error)}") from None


def _open(file: IO[bytes]) -> pyarrow.parquet.ParquetFile:
    return pyarrow.parquet.ParquetFile(
        file,
        buffer_size=2**18,  # Or a whole row group is read at once.
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # Spark's. In nanoseconds, the year 9999 would wrap.
    )
