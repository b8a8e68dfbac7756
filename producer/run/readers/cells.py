"""Cells that come as Python objects, from Arrow or from a caller, and cells as text."""

import json
import math
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from tokenspool.schemas.errors import InvalidJob

_PLAIN = {str, int, bool, bytes, type(None)}
_PANDAS_NULLS = {"NAType", "NaTType"}


def plain(value: Any) -> Any:
    """`value` as JSON would hold it, except that bytes stay bytes. NaN and the like are None."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if type(value).__name__ in _PANDAS_NULLS:
        return None
    if hasattr(value, "tolist"):  # NumPy's, which would give a time in nanoseconds as an integer.
        kind = getattr(getattr(value, "dtype", None), "kind", None)
        return plain((value.astype(f"{kind}8[us]") if kind in ("m", "M") else value).tolist())
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)


def decoded(column: str, value: Any) -> Any:
    """With its bytes as text. Some writers of Parquet store all their text as bytes."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise InvalidJob(f"column {column!r} holds bytes that are not UTF-8 text") from None
    if isinstance(value, list):
        return [decoded(column, item) for item in value]
    if isinstance(value, dict):
        return {key: decoded(column, item) for key, item in value.items()}
    return value


def unpadded(value: Any) -> Any:
    """Without the nulls that Arrow gives a map for the keys that only other rows have."""
    if isinstance(value, list):
        return [unpadded(item) for item in value]
    if isinstance(value, dict):
        return {key: unpadded(item) for key, item in value.items() if item is not None}
    return value


def prompt_text(column: str, value: Any) -> str:
    """A cell as it goes into a prompt. One that stands for a missing value has no such form."""
    if value is None:
        raise InvalidJob(f"column {column!r} is null")
    try:
        value = decoded(column, value)
        if isinstance(value, str):
            return value
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except InvalidJob:
        raise
    except ValueError:
        raise InvalidJob(f"column {column!r} holds NaN or an infinity") from None
    except RecursionError:
        raise InvalidJob(f"column {column!r} is nested too deep") from None
