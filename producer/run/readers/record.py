"""One row of an input, whatever its format."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TextIO

# A line may hold more than its job: escapes, and columns that no template names.
MAX_LINE = 2**25  # Characters.
LINE_TOO_LONG = f"it is over the limit of {MAX_LINE:,} characters"

# Text is decoded with `surrogateescape`, so that a bad byte costs one row and not the file.
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")

# Says what is wrong with these names as a table's columns, or None if they will do.
ColumnCheck = Callable[[list[str]], str | None]
# What a record's cells hold: text as it was typed, JSON's values, or those and `bytes`. Arrow's are
# of the last kind, but each of its maps has the keys of all the maps in its column.
Cells = Literal["text", "json", "binary", "arrow"]


class Record(NamedTuple):
    place: str  # "line 7", or "row 7" in an input without lines.
    value: Any = None
    fault: str | None = None  # Why there is no value.


class Input(Protocol):
    """Records that can be read any number of times, and are the same each time."""

    name: str
    cells: Cells

    @property
    def columns(self) -> list[str] | None:
        """The columns' names, if they are known without reading the records."""

    def records(self, check: ColumnCheck) -> Generator[Record, None, None]:
        """From the start. `check` picks a text table's header from among its first rows."""

    def holds(self, path: Path) -> bool:
        """Whether writing to `path` would change this input."""


def encoding_fault(text: str, encoding: str) -> str | None:
    if text.isascii() or not (found := _ESCAPED_BYTE.search(text)):
        return None
    return (
        f"byte {ord(found[0]) - 0xDC00:#x} is not {encoding}; "
        "name the file's encoding, as in --encoding cp1252"
    )


def bounded_lines(text: TextIO, limit: int = MAX_LINE) -> Iterator[str | None]:
    """A line that is too long is None, and is never in memory whole."""
    while line := text.readline(limit + 1):
        if len(line) <= limit or line.endswith("\n"):
            yield line
        else:
            skip_line(text)
            yield None


def skip_line(text: TextIO) -> None:
    while (rest := text.readline(2**20)) and not rest.endswith("\n"):
        pass


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def column_key(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return "_".join(name.casefold().split())
