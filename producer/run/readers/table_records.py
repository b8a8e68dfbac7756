"""Records from CSV and TSV. Every cell stays the text that was typed."""

import csv
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

from tokenspool.producer.run.readers.record import (
    LINE_TOO_LONG,
    ColumnCheck,
    Record,
    bounded_lines,
    column_key,
    encoding_fault,
    repeated,
)
from tokenspool.schemas.errors import SetupError

if TYPE_CHECKING:
    from _csv import Reader

HEADER_LINES = 30  # How far down a header may stand, under a title and notes.


@dataclass(frozen=True, slots=True)
class Dialect:
    delimiter: str
    quotes: bool
    padded: bool = False  # A space follows each delimiter.

    def reader(self, lines: Iterable[str], strict: bool) -> "Reader":
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )


@dataclass(frozen=True, slots=True)
class Header:
    """A row that may be the header."""

    dialect: Dialect
    line: int  # Its last line.
    names: list[str]
    widest_above: int

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def read_table(
    text: TextIO, name: str, delimiters: str, quotes: bool, check: ColumnCheck
) -> Generator[Record, None, list[str]]:
    """Yields the rows, and returns the names in the header."""
    csv.field_size_limit(2**31 - 1)  # The limit on a job's size is the one that applies.
    lines = _lines(text, name)
    head = list(itertools.islice(lines, HEADER_LINES))
    headers = [each for delimiter in delimiters for each in _headers(head, delimiter, quotes)]
    if not headers:
        return []
    header = _choose(headers, name, text.encoding, check)
    columns = _columns(header, name)
    reader = header.dialect.reader(itertools.chain(head[header.line :], lines), strict=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            fault = f"a quote is out of place ({error}); if quotes are plain text, use --no-quotes"
            if header.line + reader.line_num > line:
                # It has swallowed later lines, and nothing says which of them were rows.
                raise SetupError(f"{name} line {line}: {fault}") from None
            yield Record(f"line {line}", fault=fault)
            continue
        if cells is None:
            return [column for column in header.names if column]
        if any(cell.strip() for cell in cells):
            yield _record(f"line {line}", cells, header, columns, text.encoding)


def _lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(text), 1):
        if line is None:  # It may end inside a quote, so nothing says where the next row starts.
            raise SetupError(f"{name} line {number}: {LINE_TOO_LONG}")
        yield line


def _headers(head: list[str], delimiter: str, quotes: bool) -> Iterator[Header]:
    reader = Dialect(delimiter, quotes).reader(head, strict=False)
    start = widest = 0
    for cells in reader:
        dialect = Dialect(delimiter, quotes)
        if len(cells) > 1 and cells[0][:1] != " " and all(cell[:1] == " " for cell in cells[1:]):
            dialect = Dialect(delimiter, quotes, padded=True)
            cells = next(dialect.reader(head[start:], strict=False))
        header = Header(dialect, reader.line_num, [cell.strip() for cell in cells], widest)
        if header.width:
            yield header
        start, widest = reader.line_num, max(widest, header.width)


def _choose(headers: list[Header], name: str, encoding: str, check: ColumnCheck) -> Header:
    """The first row with the columns that are needed, under nothing but narrower title rows."""
    fitting = [header for header in headers if check(header.names) is None]
    first = min(fitting, key=lambda header: (header.line, -header.width), default=None)
    # A row of data can hold a column's name by chance, but it is no wider than the real header.
    if first and first.width > first.widest_above:
        header, fault = first, None
    else:
        top = min(header.line for header in headers)
        header = max(headers, key=lambda header: (header.line == top, header.width))
        fault = check(header.names)
        if first:
            fault = f"{fault}. If the header is line {first.line}, delete the lines above it"
    if fault := encoding_fault("".join(header.names), encoding) or fault:
        raise SetupError(f"{name} line {header.line}: {fault}")
    return header


def _columns(header: Header, name: str) -> list[str]:
    if column := repeated(filter(None, header.names)):
        raise SetupError(f"{name} line {header.line}: two columns are named {column!r}")
    return [column or f"column {number}" for number, column in enumerate(header.names, 1)]


def _record(
    place: str, cells: list[str], header: Header, columns: list[str], encoding: str
) -> Record:
    if fault := encoding_fault("".join(cells), encoding):
        return Record(place, fault=fault)
    # Spreadsheets pad rows with empty cells, the header too.
    width = max(number for number, name in enumerate(header.names, 1) if name)
    if len(cells) < width or any(cells[len(columns) :]):
        fault = f"the header has {width} cells, this row {len(cells)}"
        if len(cells) > width:
            fault += f"; quote a cell that holds {header.dialect.delimiter!r}"
        return Record(place, fault=fault)
    if all(map(str.__eq__, map(column_key, cells), map(column_key, header.names))) and width > 1:
        return Record(place, fault="the header is repeated here")
    named = zip(columns, cells, header.names, strict=False)
    return Record(place, {column: cell for column, cell, name in named if name or cell})
