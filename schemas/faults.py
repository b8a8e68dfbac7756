"""Checking values from outside. A fault is told in one line that names its field."""

import math
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tokenspool.schemas.errors import InvalidJob

MAX_DEPTH = 64
NUMBERS = {int, float, bool}


def invalid(error: ValidationError) -> InvalidJob:
    """The first fault. A validator that raises `InvalidJob` has said it all already."""
    fault = error.errors(include_url=False)[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, InvalidJob):
        return cause
    name, *path = fault["loc"] or ["a key"]  # There is no place if the key itself is no Unicode.
    if fault["type"] == "missing":
        return InvalidJob.about(str(name), f'needs "{path[-1]}"' if path else "is required")
    where = "".join(f"[{step}]" for step in path if isinstance(step, int))
    rule = cause or fault["msg"].replace("Input ", "", 1)
    return InvalidJob(f'"{name!s:.64}"{where}: {rule}, got {fault["input"]!r:.60}', field=str(name))


class Body(BaseModel):
    """The parameters of a request."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    @classmethod
    def read(cls, body: object) -> Self:
        """Raises `InvalidJob`. A key that is null counts as absent."""
        if not isinstance(body, dict):
            raise InvalidJob("the request's body must be a JSON object")
        try:
            return cls.model_validate({k: v for k, v in body.items() if v is not None})
        except ValidationError as error:
            raise invalid(error) from None


def plain(field: str, value: Any, depth: int = MAX_DEPTH) -> Any:
    """`value` in Python's own types. Refuses what msgpack could not carry, or a worker not walk."""
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, known without importing it.
        value = value.tolist()
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            complaint = f"has a lone surrogate at character {error.start}"
            raise InvalidJob.about(field, complaint) from None
    elif isinstance(value, dict | list):
        if depth == 0:
            raise InvalidJob.about(field, f"nests more than {MAX_DEPTH} deep")
        items = [*value, *value.values()] if isinstance(value, dict) else value
        if NUMBERS.issuperset(map(type, items)):
            return value
        if isinstance(value, list):
            return [plain(field, item, depth - 1) for item in value]
        return {plain(field, k, depth - 1): plain(field, v, depth - 1) for k, v in value.items()}
    return value


def finite_float(text: str) -> float:
    """For `json.loads`, which would take 1e999 for infinity."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is too large for a float")
    return number
