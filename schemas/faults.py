"""pydantic's validation errors, as one line that names the field."""

from pydantic import ValidationError

from tokenspool.schemas.errors import InvalidJob


def invalid(error: ValidationError) -> InvalidJob:
    """The first fault. A validator that raises `InvalidJob` has said it all already."""
    fault = error.errors(include_url=False)[0]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, InvalidJob):
        return cause
    name, *path = fault["loc"]
    where = "".join(f"[{step}]" for step in path if isinstance(step, int))
    rule = cause or fault["msg"].replace("Input ", "", 1)
    return InvalidJob(f'"{name!s:.64}"{where}: {rule}, got {fault["input"]!r:.60}', field=str(name))
