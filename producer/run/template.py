"""A prompt with `{column}` holes. Unlike in `str.format`, a name may hold dots and spaces.

Where no column has the whole name, `{parsed.mood}` is the field `mood` of the column `parsed`.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenspool.producer.run.fields import text_of_file
from tokenspool.producer.run.readers.cells import prompt_text
from tokenspool.producer.run.readers.record import column_key
from tokenspool.schemas.errors import InvalidJob, SetupError

_HOLE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    def __init__(self, text: str, may_be_fixed: bool = False) -> None:
        """It `may_be_fixed` if the rows differ in their images."""
        self.text = text
        self._holes = [name for name in _HOLE.findall(text) if name]
        if not (self._holes or may_be_fixed):
            raise SetupError("--template names no column; write one in braces, as in {text}")

    def check(self, columns: Collection[str]) -> str | None:
        """What is wrong with a row that has these columns, if anything."""
        try:
            for hole in self._holes:
                _column(hole, columns)
        except InvalidJob as error:
            return str(error)
        return None

    def fits(self, row: Mapping[str, Any]) -> bool:
        """Raises `InvalidJob` if a hole names nothing. Inside a null, nobody can tell."""
        cells = [_cell(hole, row) for hole in self._holes]
        return not any(rest for _, rest in cells)

    def is_blank(self, row: Mapping[str, Any]) -> bool:
        """Whether the row would fill no hole, as a row of totals or of units would not."""
        try:
            return all(_cell(hole, row)[0] == "" for hole in self._holes)
        except InvalidJob:
            return False

    def fill(self, row: Mapping[str, Any]) -> str:
        def replace(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            value, rest = _cell(match[1], row)
            if type(value) is str:
                return value
            return prompt_text(match[1].removesuffix(f".{rest}") if rest else match[1], value)

        return _HOLE.sub(replace, self.text)


def template_from(
    text: str | None, file: Path | None, may_be_fixed: bool = False
) -> Template | None:
    if file is None:
        return None if text is None else Template(text, may_be_fixed)
    if text is not None:
        raise SetupError("give --template or --template-file, not both")
    # Editors end a file with a newline, which would change what a model writes next.
    # The shell's $(cat FILE) drops them too.
    return Template(text_of_file("--template-file", file).rstrip("\n"), may_be_fixed)


def _cell(hole: str, row: Mapping[str, Any]) -> tuple[Any, str]:
    """The hole's value. If a null stands on the way to it: None, and the rest of the way."""
    if hole in row:
        return row[hole], ""
    column, rest = _column(hole, row)
    value = row[column]
    while rest:
        if value is None or value == "":  # CSV has no other way to write a null.
            return None, rest
        if isinstance(value, str):  # Nor a struct, but as JSON text.
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if not isinstance(value, dict):
            raise InvalidJob(f"the template names {hole!r}, but {column!r} has no fields")
        column, rest = _column(rest, value, f"{hole!r}, but the fields of {column!r} are")
        value = value[column]
    return value, ""


def _column(name: str, columns: Collection[str], context: str = "") -> tuple[str, str]:
    """The column that is the longest start of a dotted name, and what is left of the name."""
    start = name
    while start:
        rest = name[len(start) + 1 :]
        if start in columns:
            return start, rest
        alike = [column for column in columns if column_key(column) == column_key(start)]
        if len(alike) == 1:
            return alike[0], rest
        if alike:
            raise InvalidJob(
                f"the template's {start!r} could be any of the columns {_listed(alike)}"
            )
        start = start.rpartition(".")[0]
    hint = " (for a plain brace, write two)" if '"' in name else ""
    context = context or f"{name!r}{hint}, but the columns are"
    raise InvalidJob(f"the template names {context} {_listed(columns)}")


def _listed(columns: Collection[str]) -> str:
    return ", ".join(f"{column!r:.60}" for column in columns if column)
