"""A prompt with `{column}` holes. Unlike in `str.format`, a name may hold dots and spaces."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tokenspool.producer.batch.cells import prompt_text
from tokenspool.producer.batch.record import column_key
from tokenspool.schemas.errors import InvalidJob, SetupError

_HOLE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        self._holes = [name for name in _HOLE.findall(text) if name]
        if not self._holes:
            raise SetupError("--template names no column; write one in braces, as in {text}")

    def check(self, columns: Collection[str]) -> str | None:
        """What is wrong with a row that has these columns, if anything."""
        try:
            for hole in self._holes:
                _column(hole, columns)
        except InvalidJob as error:
            return str(error)
        return None

    def is_blank(self, row: Mapping[str, Any]) -> bool:
        """Whether the row would fill no hole, as a row of totals or of units would not."""
        return self.check(row) is None and all(row[_column(h, row)] == "" for h in self._holes)

    def fill(self, row: Mapping[str, Any]) -> str:
        def replace(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            value = row[_column(match[1], row)]
            return value if type(value) is str else prompt_text(match[1], value)

        return _HOLE.sub(replace, self._text)


def _column(hole: str, columns: Collection[str]) -> str:
    if hole in columns:
        return hole
    alike = [column for column in columns if column_key(column) == column_key(hole)]
    if len(alike) == 1:
        return alike[0]
    listed = ", ".join(f"{column!r:.60}" for column in alike or columns if column)
    if alike:
        raise InvalidJob(f"the template's {hole!r} could be any of the columns {listed}")
    hint = " (for a plain brace, write two)" if '"' in hole else ""
    raise InvalidJob(f"the template names {hole!r}{hint}, but the columns are {listed}")
