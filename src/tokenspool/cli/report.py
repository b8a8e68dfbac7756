"""What the operator's commands print: aligned columns, or JSON Lines."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import typer

from tokenspool.producer.terminal import json_line, one_line, tell

_MEASURED_ROWS = (
    200  # The columns' widths are those of the first rows, so that the rest can stream.
)


def print_rows(
    rows: Iterable[Mapping[str, Any]], columns: Sequence[str], as_json: bool, if_none: str
) -> None:
    with _until_reader_leaves():
        if as_json:
            sys.stdout.buffer.writelines(map(json_line, rows))
            return
        lines = ([_cell(row.get(name)) for name in columns] for row in rows)
        if not (first := [*islice(lines, _MEASURED_ROWS)]):
            tell(if_none)
            return
        first.insert(0, [name.upper() for name in columns])
        widths = [max(map(len, column)) for column in zip(*first, strict=True)]
        for cells in chain(first, lines):
            line = "  ".join(map(str.ljust, cells, widths)).rstrip()
            sys.stdout.buffer.write(f"{line}\n".encode())


def print_outcome(outcome: Mapping[str, Any], words: str, as_json: bool) -> None:
    with _until_reader_leaves():
        sys.stdout.buffer.write(json_line(outcome) if as_json else f"{one_line(words)}\n".encode())


def _cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int() | float():
            return f"{value:,.0f}"
        case list():
            return ", ".join(map(_cell, value))
        case dict():
            return ": ".join(map(_cell, value.values()))
    return one_line(str(value)).replace("\t", "\\t")


@contextmanager
def _until_reader_leaves() -> Iterator[None]:
    try:
        yield
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # As after `| head`.
        raise typer.Exit(141) from None
