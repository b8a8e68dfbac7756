"""Records from JSON Lines, from a JSON array, or from indented objects one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import TextIO

from tokenspool.producer.run.readers.record import (
    LINE_TOO_LONG,
    MAX_LINE,
    Record,
    bounded_lines,
    encoding_fault,
    skip_line,
)
from tokenspool.schemas.errors import SetupError

_DOCUMENT_START = re.compile(r"\s*(\{\s*$|\[\s*($|[{\]]))")
_SPACE = re.compile(r"\s*")
# Files that were joined with `cat` hold a byte-order mark at the start of each part.
PADDING = "\ufeff \t\n\x1a"


def read_json(text: TextIO, name: str) -> Iterator[Record]:
    number = 1
    while (first := text.readline(MAX_LINE + 1)) and not first.strip(PADDING):
        number += 1
    if _DOCUMENT_START.match(first):
        yield from _documents("\n" * (number - 1) + first + text.read(), text.encoding, name)
        return
    if is_too_long := len(first) > MAX_LINE and not first.endswith("\n"):
        skip_line(text)
    lines = itertools.chain([None if is_too_long else first], bounded_lines(text))
    for place, line in zip(map("line {}".format, itertools.count(number)), lines, strict=False):
        if line is None:
            yield Record(place, fault=LINE_TOO_LONG)
        elif line := line.strip(PADDING):
            yield parse_line(place, line, text.encoding)


def parse_line(place: str, line: str, encoding: str) -> Record:
    if fault := encoding_fault(line, encoding):
        return Record(place, fault=fault)
    try:
        return Record(place, json.loads(line))
    except (ValueError, RecursionError) as error:
        return Record(place, fault=_not_json(error))


def _documents(text: str, encoding: str, name: str) -> Iterator[Record]:
    """Values may span lines here, so after a fault nothing says where the next one starts."""
    decoder = json.JSONDecoder()
    line, counted, position, in_array = 1, 0, 0, False
    while (position := _skip_space(text, position)) < len(text):
        if text[position] in (",]" if in_array else "["):
            in_array = text[position] != "]"
            position += 1
            continue
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line)
            raise SetupError(f"{name} line {where}: {_not_json(error)}") from None
        fault = encoding_fault(text[counted:position], encoding)
        yield Record(f"line {line}", None if fault else value, fault)
    if in_array:
        raise SetupError(f"{name} line {line}: the array has no closing bracket; is it cut short?")


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return "not valid JSON: " + ("nested too deep" if type(error) is RecursionError else str(error))
