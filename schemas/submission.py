"""The options that say when and where a job runs. They are given beside a job, and not in it.

Every way to submit takes `SubmitOptions` as a whole. So a new option is declared here, checked for
other languages in ledger/lua/submit.lua, and read where it takes effect.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.faults import invalid

MAX_NAME_BYTES = 1024  # Of an id, a model's name, a group's, or an affinity key.


def is_name(value: object) -> bool:
    try:
        return isinstance(value, str) and 0 < len(value.encode()) <= MAX_NAME_BYTES
    except UnicodeEncodeError:
        return False


def _name(text: str) -> str:
    if not is_name(text):
        raise ValueError(f"should be 1 to {MAX_NAME_BYTES:,} bytes of UTF-8")
    return text


def _tenant(text: str) -> str:
    """It becomes a part of keys in Redis and of ids."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", text):
        raise ValueError("should be 1 to 64 letters, digits and ._-, the first a letter or digit")
    return text


Priority = Literal["high", "normal", "low"]
Name = Annotated[str, AfterValidator(_name)]
NameOrEmpty = Annotated[str, AfterValidator(lambda text: text and _name(text))]
TenantName = Annotated[str, AfterValidator(_tenant)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Trace = Annotated[str, Field(pattern=r"^$|^(?i)[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")]


class SubmitOptions(TypedDict, total=False):
    """An option that is None counts as absent. Its description is the help of its flag."""

    priority: Annotated[Priority | None, Field(description="Higher ones go first, and preempt.")]
    expires: Annotated[Seconds | None, Field(description="Fail unless started in these seconds.")]
    group: Annotated[Name | None, Field(description="Share one turn with this group's jobs.")]
    affinity: Annotated[NameOrEmpty | None, Field(description="Prefer this key's last worker.")]
    interval: Annotated[Seconds | None, Field(description="Seconds between a job's chunks.")]
    pin: Annotated[Name | None, Field(description="Jobs of this name run on the same weights.")]
    trace: Annotated[Trace | None, Field(description="A W3C traceparent for the worker's spans.")]
    tenant: Annotated[TenantName | None, Field(description="Whose turn, limits and usage it has.")]


@with_config(ConfigDict(strict=True, extra="forbid", defer_build=True))
class SingleSubmitOptions(SubmitOptions, total=False):
    """Only `submit` takes these. `map` and `run` use them to follow their own jobs."""

    notify: Name | None
    caller: Name | None
    lease: Seconds | None


OPTION_NAMES = tuple(SubmitOptions.__annotations__)
_CHECKER = TypeAdapter(SingleSubmitOptions)


def check_options(given: Mapping[str, Any], *, single: bool = False) -> SubmitOptions:
    """The options that are set. Raises `InvalidJob` for one that is wrong or unknown."""
    options = {name: value for name, value in given.items() if value is not None}
    known = SingleSubmitOptions.__annotations__ if single else OPTION_NAMES
    if unknown := [name for name in options if name not in known]:
        raise InvalidJob.about(unknown[0], f"is no option here; they are {', '.join(known)}")
    try:
        return _CHECKER.validate_python(options) if options else {}
    except ValidationError as error:
        raise invalid(error) from None


def take_options(arguments: dict[str, Any], prefix: str = "") -> SubmitOptions:
    """As `check_options`, for the options among other arguments. It takes them out."""
    return check_options({name: arguments.pop(prefix + name, None) for name in OPTION_NAMES})
