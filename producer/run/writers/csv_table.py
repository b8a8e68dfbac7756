"""Results as CSV or TSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import IO, Any

from tokenspool.producer.run.readers.record import ColumnCheck, Input
from tokenspool.producer.run.writers.columns import input_shapes, result_names
from tokenspool.producer.run.writers.shapes import Shape
from tokenspool.producer.terminal import as_base64, json_text
from tokenspool.schemas.chunk import floats_of

# Some spreadsheets trim a cell first, and some take the full-width forms of these signs too.
_FORMULA = re.compile("[\t\r]|[\\s\0]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"\s*[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?\s*")
# An earlier run's columns, with any prefix and number.
_ENDING_COLUMN = re.compile(r"finish_reason(_\d+)?$")
_MODEL_COLUMN = re.compile(r"(text|reasoning|parsed)(_\d+)?$")


def write_csv(
    file: IO[bytes],
    source: Input,
    check: ColumnCheck,
    results: Iterable[Mapping[str, Any]],
    shapes: dict[str, Shape],
    prefix: str,
    delimiter: str,
) -> None:
    inputs = source.columns or list(input_shapes(source, check))
    # The input's cells stay as they are, unless a model wrote them in an earlier run.
    chained = any(map(_ENDING_COLUMN.search, inputs))
    spellers = [_inert if chained and _MODEL_COLUMN.search(name) else _text for name in inputs]
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(inputs + result_names(shapes, inputs, prefix))
    for record, result in zip(source.records(check), results, strict=True):
        row = record.value if isinstance(record.value, dict) else {}
        cells = [spell(row.get(name)) for name, spell in zip(inputs, spellers, strict=True)]
        for key in shapes:
            value = result.get(key)
            if key in ("parsed", "embedding") and key in result:
                value = json_text(floats_of(result[key]) if key == "embedding" else value)
            cells.append(_inert(value))
        writer.writerow(cells)
    text.detach()


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return as_base64(value)
    text = json_text(value)
    return "" if text == "null" else text  # NaN.


def _inert(value: Any) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe, and never runs it."""
    text = _text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
