"""The parameters of a request that say when and where its jobs run, as submit options."""

import hashlib
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.faults import Body
from tokenspool.schemas.submission import Priority, SubmitOptions, is_name, take_options

_PRIORITY_OF: dict[str, Priority] = {"priority": "high", "fast": "high", "flex": "low"}
TIER_OF: dict[Priority, str] = {"high": "priority", "normal": "default", "low": "flex"}

MAX_METADATA = 16


def _first_entries(value: object) -> object:
    """One too many is enough to refuse it, and an error for each of a million would be slow."""
    return dict(islice(value.items(), MAX_METADATA + 1)) if isinstance(value, dict) else value


Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=MAX_METADATA),
    BeforeValidator(_first_entries),
]


class ModelBody(Body):
    """A body that names a model. Keys that no subclass declares are left in `rest`."""

    model_config = ConfigDict(strict=True, extra="allow")

    model: str = Field(default="", validate_default=True)

    @field_validator("model", mode="before")
    @classmethod
    def _is_a_name(cls, model: object) -> object:
        if not (isinstance(model, str) and model and model.isprintable()):
            raise InvalidJob.about("model", "must name a model")
        return model

    @property
    def rest(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra


class SubmitBody(ModelBody):
    service_tier: Literal["auto", "default", "scale", "priority", "fast", "flex"] = "auto"
    prompt_cache_key: Any = None

    def take_options(self) -> SubmitOptions:
        """Our own names, taken out of `rest`, win over OpenAI's.

        A default tier asks for no priority, since a tenant may be held to less than normal.
        """
        options: SubmitOptions = {}
        if priority := _PRIORITY_OF.get(self.service_tier):
            options["priority"] = priority
        if is_name(key := self.prompt_cache_key):
            options["affinity"] = key
        elif key:  # It is only a hint, so no value is refused: any other goes as its digest.
            options["affinity"] = hashlib.sha256(ascii(key).encode()).hexdigest()
        if type(number := self.rest.get("priority")) is int:  # vLLM's, where the lowest goes first.
            self.rest["priority"] = "high" if number < 0 else "low" if number else None
        return options | take_options(self.rest)
