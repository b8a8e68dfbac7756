"""A job's messages as text, by the model's chat template."""

import inspect
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import product
from typing import Any

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FIRST_FORMAT, FORMAT
from tokenspool.schemas.job import Job
from tokenspool.worker.text.prompts.history import histories
from tokenspool.worker.text.prompts.images import image_placements
from tokenspool.worker.text.prompts.messages import Message, arrangements, with_schema_told
from tokenspool.worker.text.prompts.tool_lists import tool_lists
from tokenspool.worker.text.replies.effort import effort_variables

# transformers gives templates `strftime_now`, which reads the local clock, so a job that is taken
# over could get another prompt. It lets no other function in, so this macro takes that one's name.
SUBMISSION_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in submission_time.items() %}"
    "{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)
TIME_CODE = re.compile(r"(?<!{)%-?[A-Za-z]")
MARKER = re.compile(r"Message\d+Here")
SHAPES_REMEMBERED = 256

Check = Callable[[str], None]  # It raises if a rendered chat lacks something.


class ChatTemplate:
    def __init__(self, tokenizer: Any, format: int = FORMAT) -> None:
        self._tokenizer, self._format = tokenizer, format
        # These are arguments of the renderer, not variables of a template. One of them would let
        # a job bring its own template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "submission_time"} - {"tools", "documents"}
        self._kept_whole: set[object] = set()  # The shapes of chats that lose no message.

    def render(self, job: Job, submitted: float, check: Check | None = None) -> str:
        """`submitted` is the time that the template takes for now, in seconds since 1970."""
        assert job.messages is not None
        if not self._tokenizer.chat_template:
            raise InvalidJob('this model has no chat template; send "prompt" instead of "messages"')
        continuing = job.messages[-1]["role"] == "assistant"
        ours = {"add_generation_prompt": not continuing, "continue_final_message": continuing}
        variables = job.chat_template_kwargs or {}
        # Asking for what is done anyway is no fault.
        variables = {k: v for k, v in variables.items() if (k, v) not in ours.items()}
        if reserved := self._reserved & variables.keys():
            raise InvalidJob(f'"chat_template_kwargs" cannot set "{min(reserved)}"')
        if job.tools and job.tool_choice != "none":  # A model that saw them might call one anyway.
            variables["tools"] = job.tools
        try:
            template = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            if "strftime_now" in template:
                variables = variables | {"submission_time": _time_codes(template, submitted)}
                template = SUBMISSION_CLOCK + template
            return self._first_accepted(job, template, ours | variables, check)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidJob(f'the chat template refused these "messages": {error}') from None

    def _first_accepted(
        self, job: Job, template: str, variables: dict[str, Any], check: Check | None
    ) -> str:
        errors = []
        for messages, more in self._attempts(job, template, variables):
            try:
                text = self._apply(messages, template, more)
                if check:
                    check(text)
                if self._format != FIRST_FORMAT and "content" in template:
                    self._check_nothing_is_dropped(messages, template, more)
            except Exception as error:
                errors.append(error)
            else:
                return text
        raise errors[0]

    def _attempts(
        self, job: Job, template: str, variables: dict[str, Any]
    ) -> Iterator[tuple[list[Message], dict[str, Any]]]:
        """Templates differ in how they want instructions, tools and earlier calls, and in the
        efforts that they know."""
        assert job.messages is not None
        effort, format = job.reasoning_effort, self._format
        tools: list[dict[str, Any]] = [{}]
        if job.tools and "tools" in variables:
            tools = [{"tools": each} for each in tool_lists(job.tools, template, format)]
        ways = (
            way for each in image_placements(with_schema_told(job)) for way in arrangements(each)
        )
        for arranged in [job.messages] if format == FIRST_FORMAT else ways:
            for offered, messages in product(tools, histories(arranged, template, format)):
                for more in effort_variables(effort, template) if effort else [{}]:
                    yield messages, more | variables | offered

    def _apply(self, messages: list[Message], template: str, variables: dict[str, Any]) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **variables
        )
        return text

    def _check_nothing_is_dropped(
        self, messages: list[Message], template: str, variables: dict[str, Any]
    ) -> None:
        """Many templates skip a role that they do not expect at that place. Others trim or escape
        what they keep, so this renders the chat again with a marker for each text."""
        # The text beside a call is left to the template, which may take it for thinking.
        shape = [(m["role"], bool(m.get("content")) and "tool_calls" not in m) for m in messages]
        in_parts = [isinstance(each["content"], list) for each in messages]
        if (key := (template, "tools" in variables, *in_parts, *shape)) in self._kept_whole:
            return
        markers = {index: f"Message{index}Here" for index, each in enumerate(shape) if each[1]}
        marked = [*messages]
        for index, marker in markers.items():
            content = [{"type": "text", "text": marker}] if in_parts[index] else marker
            marked[index] = messages[index] | {"content": content}
        kept = set(MARKER.findall(self._apply(marked, template, variables)))
        for index, marker in markers.items():
            if marker not in kept:
                raise ValueError(f"it would leave out one whose role is {shape[index][0]!r:.60}")
        if len(self._kept_whole) >= SHAPES_REMEMBERED:
            self._kept_whole.clear()
        self._kept_whole.add(key)


def _time_codes(template: str, seconds: float) -> dict[str, str]:
    """What each of `strftime`'s codes in the template, such as %Y, stands for at that time."""
    time = datetime.fromtimestamp(seconds, UTC)
    return {code: time.strftime(code) for code in TIME_CODE.findall(template)}
