"""Arrow's columns as plain cells, the same whether or not pandas is installed."""

from typing import Any

import pyarrow as pa

from tokenspool.producer.run.readers.cells import plain

# Python has no such year, time zone or precision; or the bytes of a string are not UTF-8.
_NOT_IN_PYTHON = (ArithmeticError, LookupError, ValueError, pa.ArrowException)


def column_cells(column: pa.Array) -> list[Any]:
    # Arrow would give nanoseconds to pandas, or fail without it.
    if "[ns" not in str(column.type):
        try:
            return [plain(value) for value in column.to_pylist()]
        except _NOT_IN_PYTHON:
            pass
    return [_cell(scalar) for scalar in column]


def _cell(scalar: pa.Scalar) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.MapScalar):
        return [[_cell(pair[0]), _cell(pair[1])] for pair in scalar.values]
    if isinstance(scalar, pa.ListScalar):
        return column_cells(scalar.values)
    if isinstance(scalar, pa.StructScalar):
        return {field.name: _cell(scalar[index]) for index, field in enumerate(scalar.type)}
    if isinstance(scalar, pa.DictionaryScalar):
        return _cell(scalar.value)
    if pa.types.is_temporal(scalar.type):
        return _time(scalar)
    try:
        return plain(scalar.as_py())
    except UnicodeDecodeError:
        return scalar.as_buffer().to_pybytes()


def _time(scalar: pa.Scalar) -> Any:
    """As ISO 8601 text. What Python cannot hold, Arrow spells, in UTC if there is a zone."""
    kind, unit = scalar.type, getattr(scalar.type, "unit", None)
    try:
        if unit != "ns":
            return plain(scalar.as_py())
        if scalar.value % 1000 == 0:
            return plain(pa.scalar(scalar.value // 1000, _in_microseconds(kind)).as_py())
    except _NOT_IN_PYTHON:
        pass
    if pa.types.is_duration(kind):
        return f"{scalar.value} {unit}"
    zoned = getattr(kind, "tz", None)
    text = (scalar.cast(pa.timestamp(unit)) if zoned else scalar).cast(pa.string()).as_py()
    # Past the year 32767, where databases keep "infinity", Arrow has no date either.
    return None if text.startswith("<") else text.replace(" ", "T") + ("Z" if zoned else "")


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
