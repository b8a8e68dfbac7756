"""An input file, which can be read any number of times."""

import codecs
import gzip
import io
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from tokenspool.producer.run.readers.json_records import read_json
from tokenspool.producer.run.readers.record import Cells, ColumnCheck, Input, Record
from tokenspool.producer.run.readers.table_records import read_table
from tokenspool.producer.run.readers.unchanged import Checksums
from tokenspool.schemas.errors import SetupError

_PARQUET_MAGIC = b"PAR1"
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_SPREADSHEET_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True, slots=True)
class Spelling:
    """How a text file is written, where the user has said."""

    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool = True

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise SetupError(f"--delimiter takes one character, not {self.delimiter!r}")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise SetupError(f"--encoding: unknown encoding {self.encoding!r}") from None


class Source:
    """A text file: JSON, CSV or TSV, perhaps gzipped."""

    columns = None

    def __init__(self, file: IO[bytes], name: str, spelling: Spelling) -> None:
        self.name = name
        self._file = file
        self._spelling = spelling
        self.header: list[str] = []  # A table's column names, once it has been read to its end.
        self._suffix = Path(name.lower().removesuffix(".gz")).suffix
        start = _start(file, name)
        if start.startswith(_SPREADSHEET_MAGIC):
            raise SetupError(f"{name} is a workbook or a zip archive; save it as CSV (UTF-8)")
        self._encoding = spelling.encoding or json.detect_encoding(start)
        opening = start.decode(self._encoding, "ignore").lstrip("\ufeff \t\r\n")
        is_table = self._suffix in _TABLE_SUFFIXES or (
            self._suffix not in _JSON_SUFFIXES and not opening.startswith(("{", "["))
        )
        self.cells: Cells = "text" if is_table else "json"

    def records(self, check: ColumnCheck) -> Generator[Record, None, None]:
        with _readable(self.name):
            text = io.TextIOWrapper(_unzipped(self._file), self._encoding, errors="surrogateescape")
            try:
                if self.cells == "text":
                    delimiters = "\t,;|" if self._suffix in (".tsv", ".tab") else ",\t;|"
                    delimiters = self._spelling.delimiter or delimiters
                    quotes = self._spelling.quotes
                    self.header = yield from read_table(text, self.name, delimiters, quotes, check)
                else:
                    yield from read_json(text, self.name)
            finally:
                if not text.closed:
                    text.detach()

    def holds(self, path: Path) -> bool:
        return _is_at(self._file, path)


@contextmanager
def open_source(path: Path, spelling: Spelling) -> Iterator[Input]:
    name = "standard input" if str(path) == "-" else str(path)
    if str(path) != "-" and path.is_dir():
        need_pyarrow(name)
        from tokenspool.producer.run.readers.parquet_folder import folder_input

        yield folder_input(path)
        return
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            if not file.seekable() or file.tell():
                # The rows are counted and checked before any runs, so a pipe must be kept.
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
            file = Checksums(file, name).reader(file)
        except OSError as error:
            raise SetupError(f"cannot read {name}: {error.strerror}") from None
        if _start(file, name).startswith(_PARQUET_MAGIC):
            need_pyarrow(name)
            from tokenspool.producer.run.readers.arrow_input import parquet_input

            yield parquet_input(partial(_unzipped, file), name, partial(_is_at, file))
        else:
            yield Source(file, name, spelling)


def need_pyarrow(name: str) -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise SetupError(f'{name} is Parquet, which needs the "parquet" extra (pyarrow)') from None


def _is_at(file: IO[bytes], path: Path) -> bool:
    """Under whatever name: a link, or a shell's `<`."""
    return path.is_file() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _start(file: IO[bytes], name: str) -> bytes:
    with _readable(name):
        start: bytes = _unzipped(file).read(4096)
        return start


def _unzipped(file: IO[bytes]) -> Any:
    file.seek(0)
    zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return gzip.GzipFile(fileobj=file, mode="rb") if zipped else file


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise SetupError(f"cannot read {name}: {error}; check --encoding") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"cannot read {name}: {error}") from None
