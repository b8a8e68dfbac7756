"""A job: what to generate or score, and what to report about it."""

import difflib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from tokenspool.schemas.bounds import MAX_ADAPTER_NAME, MAX_ALTERNATIVES
from tokenspool.schemas.content import MAX_IMAGES, checked_content, images_in
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.faults import NUMBERS, invalid, plain
from tokenspool.schemas.json_schema import schema_of
from tokenspool.schemas.tools import MAX_TOOLS, Offer, read_offer

MAX_JOB_BYTES = 8 * 2**20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_CANDIDATES = 1024
MAX_BAD_WORDS = 1024

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
CONSTRAINT_FIELDS = ("json_schema", "regex", "grammar")
# Where a job leaves one of these out, its model's generation_config.json may give it.
MODEL_DEFAULT_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
REASONING_FIELDS = ("reasoning", "reasoning_budget", "reasoning_effort")

_LONG = 4096  # Items of a list or a map.

# Other servers' names, where spelling alone would point to the wrong field or to none.
SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "input_ids": "prompt_token_ids",
    "stop_sequences": "stop",
    "text": "prompt",
    "functions": "tools",
    "lora": "adapter",
    "lora_request": "adapter",
    "thinking_token_budget": "reasoning_budget",
}


def whole(value: object) -> object:
    """JavaScript has no integers, so a whole float counts as one."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _all_whole(values: object) -> object:
    """For a whole list at once, since a call for each id of a prompt would be slow."""
    if isinstance(values, list) and float in set(map(type, values)):
        return [*map(whole, values)]
    return values


def _decimal(key: object) -> object:
    """JSON has only strings for keys."""
    return int(key) if isinstance(key, str) and key.isascii() and key.isdigit() else whole(key)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


# Bounds stand before the validator, so that they reach the JSON Schema. Every list that may be
# long stops at its first bad item, since an error for each of a million would take a gigabyte.
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(whole)]
TokenIds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**31)]],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_all_whole),
]
Offset = Annotated[int, Field(gt=-(2**31), lt=2**31), BeforeValidator(whole)]
TopK = Annotated[int, Field(ge=-1, lt=2**63), BeforeValidator(whole)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(whole)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES), BeforeValidator(whole)]
BiasKey = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_decimal)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)]
BadWord = Annotated[str, Field(max_length=128, pattern="[^ ]")]
Truncation = Annotated[int, Field(ge=-1, lt=2**63), BeforeValidator(whole)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Extra = Literal[
    "token_ids",
    "pieces",
    "ranks",
    "prompt_token_ids",
    "prompt_pieces",
    "prompt_ranks",
    "candidate_token_ids",
    "token_counts",
    "reasoning_tokens",
    "stop_reason",
    "seed",
    "model",
    "timings",
    "cached_tokens",
    "usage",
    "tool_call_deltas",
    "stop_string",
]


_BIAS_PAIRS = TypeAdapter(
    Many[tuple[BiasKey, Bias]], config=ConfigDict(strict=True, defer_build=True)
)


def _first_bad_bias(biases: object) -> object:
    """A map has no such option, so one with bad entries is cut down to the first of them."""
    rest = iter(biases.items() if isinstance(biases, dict) else ())
    while pairs := [*islice(rest, _LONG)]:
        try:
            _BIAS_PAIRS.validate_python(pairs)
        except ValidationError as error:
            return dict([pairs[int(error.errors()[0]["loc"][0])]])
    return biases


def _empty(kind: type, **constraints: Any) -> Any:
    """A field that is an empty list or dict by default. Pydantic would deep-copy a literal one."""
    return Field(default_factory=kind, json_schema_extra={"default": kind()}, **constraints)


class Job(BaseModel):
    """One sample from one prompt. A field set to None counts as absent."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)

    prompt: str | None = Field(default=None, description="Text to continue.")
    messages: Many[dict[str, Any]] | None = Field(
        default=None, min_length=1, description="Chat messages, each with a role and a content."
    )
    prompt_token_ids: TokenIds | None = Field(
        default=None, description="Token ids to continue, used as they are."
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        default=None, description="Passed to the chat template."
    )
    add_special_tokens: bool = Field(
        default=True, description="Let the tokenizer add its BOS or the like to a text prompt."
    )

    max_tokens: Count | None = Field(default=None, description="The most tokens to generate.")
    min_tokens: Count = Field(default=0, description="Mask EOS and stop ids for this many tokens.")
    ignore_eos: bool = Field(default=False, description="Treat EOS as an ordinary token.")
    stop: Stops = _empty(list, description="Strings that end the output.")
    stop_token_ids: list[Count] = _empty(
        list, max_length=MAX_STOPS, description="Token ids that end the output."
    )
    include_stop_str_in_output: bool = Field(default=False, description="Keep the stop string.")
    time_limit: float | None = Field(
        default=None, gt=0, description="Seconds from the job's first start."
    )

    temperature: float = Field(default=1, ge=0, description="0 takes the most likely token.")
    top_k: TopK = Field(default=0, description="Draw from the k likeliest tokens; 0 is off.")
    top_p: float = Field(
        default=1, gt=0, le=1, description="Draw from the likeliest tokens that hold this mass."
    )
    min_p: float = Field(
        default=0, ge=0, le=1, description="Drop tokens under this share of the top probability."
    )
    repetition_penalty: float = Field(
        default=1, ge=0.01, le=100, description="Scale down the logits of tokens already seen."
    )
    presence_penalty: float = Field(
        default=0, ge=-2, le=2, description="Subtract from the logit of each generated token."
    )
    frequency_penalty: float = Field(
        default=0, ge=-2, le=2, description="Subtract from a logit once per time it was generated."
    )
    logit_bias: Annotated[dict[BiasKey, Bias], BeforeValidator(_first_bad_bias)] = _empty(
        dict, description="Add to these ids' logits."
    )
    seed: Seed | None = Field(default=None, description="Makes sampling repeatable.")

    json_schema: dict[str, Any] | None = Field(
        default=None, description="Constrain the output to JSON that fits this schema."
    )
    regex: str | None = Field(default=None, description="Constrain the output to this pattern.")
    grammar: str | None = Field(
        default=None, description="Constrain the output to this Lark or GBNF grammar."
    )

    tools: list[dict[str, Any]] | None = Field(
        default=None, max_length=MAX_TOOLS, description="Functions to call, as in OpenAI's API."
    )
    tool_choice: str | dict[str, Any] = Field(
        default="auto", description="none, auto, required, or a function as in OpenAI's API."
    )
    parallel_tool_calls: bool = Field(default=True, description="Allow several calls in one turn.")

    reasoning: bool = Field(default=False, description="Report thinking apart from the answer.")
    reasoning_budget: Count | None = Field(
        default=None, description="Close the thinking after this many tokens."
    )
    reasoning_effort: Effort | None = Field(
        default=None, description="How much to think: none, minimal, low, medium or high."
    )

    candidates: Many[str] | Many[Many[Count]] | None = Field(
        default=None, description="Continuations to score, instead of generating."
    )
    candidate_eos: bool = Field(default=False, description="End each candidate with end-of-turn.")

    skip_special_tokens: bool = Field(
        default=True, description="Leave special tokens out of the text, or show them by name."
    )
    echo: bool = Field(default=False, description="Report the prompt.")
    logprobs: bool = Field(default=False, description="Report each generated token's logprob.")
    top_logprobs: Alternatives = Field(default=0, description="Alternatives per generated token.")
    logprobs_mode: Literal["raw", "sampled"] = Field(
        default="raw", description="Report the model's own distribution, or the one drawn from."
    )
    prompt_logprobs: bool = Field(default=False, description="Report each prompt token's logprob.")
    prompt_top_logprobs: Alternatives = Field(
        default=0, description="Alternatives per prompt token."
    )
    prompt_from: Offset = Field(
        default=0, description="Where the prompt arrays start; negative counts from the end."
    )
    include: Many[Extra] = _empty(list, description="More keys to report.")

    cache_salt: str | None = Field(
        default=None, max_length=1024, description="Share caches only with jobs of this salt."
    )
    truncate_prompt_tokens: Truncation | None = Field(
        default=None, description="Keep the prompt's last n tokens; -1 keeps as many as fit."
    )
    allowed_token_ids: TokenIds | None = Field(
        default=None, description="Generate only these token ids."
    )
    bad_words: Many[BadWord] = _empty(
        list, max_length=MAX_BAD_WORDS, description="Never generate the tokens of these words."
    )
    adapter: str | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_ADAPTER_NAME,
        description="The name of a LoRA adapter of the model.",
    )

    @property
    def has_images(self) -> bool:
        return any(images_in(self.messages))

    @property
    def scores_prompt(self) -> bool:
        asked = self.prompt_logprobs or self.prompt_top_logprobs
        return bool(asked) or "prompt_ranks" in self.include

    @property
    def only_tokenizes(self) -> bool:
        """Whether it neither generates nor scores, and so never reaches the model."""
        return self.max_tokens == 0 and not (self.scores_prompt or self.candidates)

    @property
    def wants_reasoning(self) -> bool:
        """A budget or an effort implies `reasoning`."""
        return self.reasoning or self.reasoning_budget is not None or bool(self.reasoning_effort)

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the output, if one does."""
        if self.json_schema is not None:
            return "json_schema"
        return "regex" if self.regex is not None else None if self.grammar is None else "grammar"

    @property
    def offer(self) -> Offer:
        return read_offer(self.tools or [], self.tool_choice, self.parallel_tool_calls)

    @model_validator(mode="before")
    @classmethod
    def _known_fields_without_nulls(cls, fields: object) -> object:
        if not isinstance(fields, (dict, Mapping)):  # The first is much the quicker to test.
            raise InvalidJob(f"a job is a map of fields, not {type(fields).__name__}")
        present = {name: value for name, value in fields.items() if value is not None}
        known = cls.__pydantic_fields__
        if present.get("kind") == "generate":  # The other kinds are in pooling.py.
            del present["kind"]
        for name, value in present.items():
            if name not in known:
                raise unknown_field(str(name), cls)
            if name == "json_schema" and isinstance(value, type) and issubclass(value, BaseModel):
                value = schema_of(value)
            if type(value) not in NUMBERS:
                value = present[name] = plain(name, value)
            if name in ("logprobs", "prompt_logprobs") and type(value) in (int, float):
                top = name.replace("logprobs", "top_logprobs")
                raise InvalidJob.about(name, f'is true or false; for alternatives, set "{top}"')
        return present

    @field_validator("messages")
    @classmethod
    def _messages_have_content(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, message in enumerate(messages):
            if not isinstance(message.get("role"), str):
                raise InvalidJob.about("messages", 'needs a "role"', index)
            content = message.get("content")
            may_be_empty = message["role"] in ("assistant", "tool") or message.get("tool_calls")
            if isinstance(content, list):
                messages[index] = message | {
                    "content": checked_content(content, message["role"], index)
                }
            elif not (isinstance(content, str) or (content is None and may_be_empty)):
                complaint = 'needs a "content" that is a string or a list of parts'
                raise InvalidJob.about("messages", complaint, index)
        if (count := sum(1 for _ in images_in(messages))) > MAX_IMAGES:
            raise InvalidJob.about("messages", f"has {count:,} images; the limit is {MAX_IMAGES}")
        return messages

    @field_validator("tools")
    @classmethod
    def _no_tools_are_none(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        return tools or None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if (self.prompt, self.messages, self.prompt_token_ids).count(None) != 2:
            message = 'a job needs exactly one of "prompt", "messages", "prompt_token_ids"'
            raise InvalidJob(message, field="prompt")
        for field, complaint in self._conflicts():
            raise InvalidJob.about(field, complaint)
        return self

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        """Each field that does not fit the others, and why."""
        if self.chat_template_kwargs and self.messages is None:
            yield "chat_template_kwargs", 'needs "messages"'
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            yield "min_tokens", 'is more than "max_tokens"'
        if (self.json_schema, self.regex, self.grammar).count(None) < 2:
            name = "regex" if self.grammar is None else "grammar"
            yield name, f'cannot go with "{self.constraint}": a job takes at most one'
        enforced_by = self.offer.enforced_by if self.tools or self.tool_choice != "auto" else None
        if self.ignore_eos and (ending := self.constraint or enforced_by):
            yield "ignore_eos", f'cannot go with "{ending}", which ends by EOS'
        if self.tools and self.messages is None:
            yield "tools", 'needs "messages", since the chat template describes them'
        if self.tools and "tools" in (self.chat_template_kwargs or ()):
            yield "tools", 'is also in "chat_template_kwargs"; remove it there'
        if "reasoning_tokens" in self.include and not self.wants_reasoning:
            yield "reasoning_tokens", 'needs "reasoning"'
        if "tool_call_deltas" in self.include and not self.tools:
            yield "tool_call_deltas", 'needs "tools"'
        if self.truncate_prompt_tokens == 0:
            yield "truncate_prompt_tokens", "would leave no prompt; give 1 or more, or -1"
        if (candidates := self.candidates) is None:
            if self.candidate_eos or "candidate_token_ids" in self.include:
                name = "candidate_eos" if self.candidate_eos else "candidate_token_ids"
                yield name, 'needs "candidates"'
            return
        if not 1 <= len(candidates) <= MAX_CANDIDATES:
            yield "candidates", f"takes 1 to {MAX_CANDIDATES} items"
        elif isinstance(candidates[0], str) == (self.prompt_token_ids is not None):
            yield "candidates", 'are id lists after "prompt_token_ids", else strings'
        if not (self.candidate_eos or all(candidates)):
            yield "candidates", "has one that is empty"
        for name in ("max_tokens", "min_tokens", *CONSTRAINT_FIELDS):
            if getattr(self, name):
                yield name, 'cannot go with "candidates", which generate nothing'


def parse_job(fields: object) -> Job:
    """Validate fields that came from outside, or raise `InvalidJob` with a one-line cause."""
    try:
        return Job.model_validate(fields)
    except ValidationError as error:
        raise invalid(error) from None


def parse_large_job(fields: object) -> Job:
    """As `parse_job`, but it finds a fault early in a list or a map before it walks the rest."""
    if isinstance(fields, dict):
        parse_job({name: _head(value) for name, value in fields.items()})
    return parse_job(fields)


def _head(value: object) -> object:
    if isinstance(value, list) and len(value) > _LONG:
        return value[:_LONG]
    if isinstance(value, dict) and len(value) > _LONG:
        return dict(islice(value.items(), _LONG))
    return value


def over_defaults(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A job's own fields over the defaults, less those that its own rule out."""
    ruled_out: tuple[str, ...] = ()
    if "candidates" in own:
        ruled_out = ("max_tokens", "min_tokens", *CONSTRAINT_FIELDS)
    elif own.keys() & CONSTRAINT_FIELDS:
        ruled_out = ("ignore_eos", *CONSTRAINT_FIELDS)
    return {**{name: defaults[name] for name in defaults if name not in ruled_out}, **own}


def unknown_field(name: str, kind: type[BaseModel]) -> InvalidJob:
    [nearest] = difflib.get_close_matches(name[:64].lower(), kind.model_fields, n=1, cutoff=0)
    meant = SYNONYMS.get(name, nearest) if kind is Job else "input" if name == "text" else nearest
    message = f'unknown field "{repr(name[:64])[1:-1]}"; did you mean "{meant}"?'
    return InvalidJob(message, field=name[:64])
