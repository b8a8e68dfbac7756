"""pydantic's validation errors, as one line that names the field."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tokenspool.schemas.errors import InvalidJob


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
