"""vLLM's request fields, as job fields."""

import json
import re
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Alternatives, Many

# We do not honour these, so they pass only with a value that asks for nothing.
NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "return_tokens_as_token_ids": (False,),
    "return_prompt_text": (False,),
    "spaces_between_special_tokens": (False,),
    "truncation_side": ("left",),
}
# What to do instead, for a request that does ask for something by one of these.
INSTEAD = {
    "best_of": 'ask for "n" choices with "logprobs", and keep the likeliest',
    "use_beam_search": 'ask for "n" choices with "logprobs", and keep the likeliest',
    "length_penalty": 'it is for beam search; "min_tokens" and "max_tokens" bound the length',
    "return_tokens_as_token_ids": 'use "return_token_ids"',
    "return_prompt_text": "send the request to /tokenize, and its tokens to /detokenize",
    "spaces_between_special_tokens": "tokens are always joined with nothing between them",
    "truncation_side": 'a prompt always keeps its end, as with "left"',
    "logprob_token_ids": 'use /v1/decisions, or a job\'s "candidates"',
    "chat_template": "render the prompt yourself, and send it to /v1/completions",
    "documents": 'put them in "chat_template_kwargs"',
    "guided_whitespace_pattern": 'put "x-guidance": {"whitespace_flexible": true} in the schema',
    "request_id": "send it as the header x-request-id",
    "session_id": 'use "prompt_cache_key"',
    "stream_interval": 'use "interval", which is in seconds',
    "prompt_embeds": 'send text or token ids as "prompt"',
    "repetition_detection": 'use "repetition_penalty" and "max_tokens"',
}
_OPTIONS_INSTEAD = {
    "whitespace_pattern": INSTEAD["guided_whitespace_pattern"],
    "structural_tag": 'use "tools" with "strict", or a "grammar"',
}
# JSON is always written on one line, and an object is closed unless its schema opens it.
_DONE_ANYWAY = ("disable_any_whitespace", "disable_additional_properties")
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
CONSTRAINING = ("structured_outputs", *_GUIDED)


class VllmFields(BaseModel):
    """Those that are spelled otherwise in a job, or that add to the answer."""

    model_config = ConfigDict(defer_build=True)

    structured_outputs: dict[str, Any] = Field(
        default={}, description="One of json, regex, choice, grammar and json_object."
    )
    guided_json: Any = Field(default=None, description="A JSON Schema, as an object or as text.")
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: str | None = Field(default=None, description="Ignored.")
    return_token_ids: bool = False
    prompt_logprobs: Alternatives | None = Field(
        default=None, description="Score the prompt's tokens, with this many alternatives."
    )

    def constraints(self) -> list[tuple[str, dict[str, Any]]]:
        """For each that the request has: the parameter that holds it, and its job field."""
        given = [(name, name.removeprefix("guided_"), getattr(self, name)) for name in _GUIDED]
        given += [("structured_outputs", *each) for each in self.structured_outputs.items()]
        return [
            (name, _constraint(name, kind, value))
            for name, kind, value in given
            if value is not None and value is not False and kind not in _DONE_ANYWAY
        ]

    def with_reports(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A job's fields, asking also for what `return_token_ids` and `prompt_logprobs` show."""
        extras = ["prompt_token_ids", "token_ids"] if self.return_token_ids else []
        if self.prompt_logprobs is not None:
            extras += ["prompt_token_ids", "prompt_pieces", "prompt_ranks"]
            top = max(self.prompt_logprobs, fields.get("prompt_top_logprobs", 0))
            fields = fields | {"prompt_logprobs": True, "prompt_top_logprobs": top}
        if not extras:
            return fields
        return fields | {"include": [*dict.fromkeys([*fields.get("include", ()), *extras])]}


def _constraint(parameter: str, kind: str, value: object) -> dict[str, Any]:
    match kind, value:
        case "json", dict():
            return {"json_schema": value}
        case "json", str(text):
            try:
                return {"json_schema": json.loads(text)}
            except (ValueError, RecursionError) as error:
                complaint = f"has a schema that is not valid JSON: {error}"
        case "json_object", True:
            return {"json_schema": {"type": "object"}}
        case "regex" | "grammar", str():
            return {kind: value}
        case "choice", [_, *_] as choices if all(isinstance(each, str) for each in choices):
            return {"regex": "|".join(_escaped(str(each)) for each in choices)}
        case "json" | "json_object" | "regex" | "grammar" | "choice", _:
            complaint = f"cannot take {value!r:.60} as its {kind}"
        case _:
            instead = _OPTIONS_INSTEAD.get(kind, "use json, regex, choice, grammar or json_object")
            complaint = f'has "{kind:.64}", which is not supported; {instead}'
    raise InvalidJob.about(parameter, complaint)


def _escaped(text: str) -> str:
    """For Rust's regular expressions, which refuse some of the escapes that `re.escape` writes."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
