"""Other APIs for a chat. Their requests are rewritten as a chat's, so all get the same tokens."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from tokenspool.producer.openai.chat import ChatRequest
from tokenspool.producer.openai.request import JOB_FIELDS, Translation, refusal
from tokenspool.producer.openai.scheduling import ModelBody
from tokenspool.producer.vllm.fields import CONSTRAINING
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.faults import plain
from tokenspool.schemas.formats import FORMAT
from tokenspool.schemas.submission import OPTION_NAMES


class Options(BaseModel):
    """An object inside a body. The APIs keep adding hints to these, so other keys are ignored."""

    model_config = ConfigDict(strict=True, defer_build=True)


class Dialect(ModelBody):
    # Parameters of a chat that it takes too, under the same names.
    extras: ClassVar[tuple[str, ...]] = (
        *(*JOB_FIELDS, *OPTION_NAMES, *CONSTRAINING),
        *("reasoning_budget", "prompt_cache_key"),
    )
    ignored: ClassVar[tuple[str, ...]] = ()  # Parameters that cannot change the answer.
    instead: ClassVar[dict[str, str]] = {}  # Advice for parameters that are not honoured.
    names: ClassVar[dict[str, str]] = {}  # A chat's parameters, as this API calls them.

    @classmethod
    def read(cls, body: object) -> Self:
        """Parts of a body are written as JSON again, so nothing in it may fail at that."""
        for name, value in body.items() if isinstance(body, dict) else ():
            try:
                json.dumps(plain(name, value), allow_nan=False)
            except InvalidJob:
                raise
            except ValueError:
                raise InvalidJob.about(name, "has a number that is not finite") from None
        return super().read(body)

    def checked_extras(self) -> dict[str, Any]:
        """The parameters that this class does not declare. Refuses any that it does not take."""
        extras = {name: value for name, value in self.rest.items() if name not in self.ignored}
        for name in extras:
            if name not in self.extras or name in self.instead:
                raise refusal(name, [*type(self).model_fields, *self.extras], self.instead)
        return extras

    def as_chat(
        self, parameters: dict[str, Any], defaults: Mapping[str, Any] = {}, format: int = FORMAT
    ) -> Translation:
        """`parameters` are a chat's, made of those that this class declares."""
        body = self.checked_extras()
        body |= {name: value for name, value in parameters.items() if value is not None}
        try:
            return ChatRequest.read(body | {"model": self.model}).translate(defaults, format)
        except InvalidJob as error:
            if not (name := self.names.get(error.field or "")):
                raise
            message = str(error).replace(f'"{error.field}"', f'"{name}"', 1)
            raise InvalidJob(message, error.code, name) from None


def function_tool(
    name: object, description: object, parameters: object, strict: object
) -> dict[str, Any]:
    """A chat template prints a tool as it is, so its keys have the order of OpenAI's examples."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def schema_format(schema: dict[str, Any] | None) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def unusable_tool(name: object) -> InvalidJob:
    """Tools that only the API's own host can run are left out, unless one of them is demanded."""
    complaint = f"demands {name!r:.60}, which this server cannot run; offer a function instead"
    return InvalidJob.about("tool_choice", complaint)
