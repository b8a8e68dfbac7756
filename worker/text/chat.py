"""A job's messages as text, by the model's chat template."""

import inspect
import re
from datetime import UTC, datetime
from typing import Any

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job
from tokenspool.worker.text.replies.effort import effort_variables
from tokenspool.worker.text.replies.history import described, histories

# transformers gives templates `strftime_now`, which reads the local clock, so a job that is taken
# over could get another prompt. It lets no other function in, so this macro takes that one's name.
SUBMISSION_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in submission_time.items() %}"
    "{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)
TIME_CODE = re.compile(r"(?<!{)%-?[A-Za-z]")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # These are arguments of the renderer, not variables of a template. One of them would let
        # a job bring its own template.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "submission_time"} - {"tools", "documents"}

    def render(self, job: Job, submitted: float) -> str:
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
            if job.tools and "tools" in variables:
                variables["tools"] = described(job.tools, template)
            return self._first_accepted(job, template, ours | variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidJob(f'the chat template refused these "messages": {error}') from None

    def _first_accepted(self, job: Job, template: str, variables: dict[str, Any]) -> str:
        """Templates differ in the efforts that they know, and in how they want earlier calls."""
        assert job.messages is not None
        effort, errors = job.reasoning_effort, []
        for messages in histories(job.messages, template):
            for more in effort_variables(effort, template) if effort else [{}]:
                try:
                    text: str = self._tokenizer.apply_chat_template(
                        messages, chat_template=template, tokenize=False, **more | variables
                    )
                except Exception as error:
                    errors.append(error)
                else:
                    return text
        raise errors[0]


def _time_codes(template: str, seconds: float) -> dict[str, str]:
    """What each of `strftime`'s codes in the template, such as %Y, stands for at that time."""
    time = datetime.fromtimestamp(seconds, UTC)
    return {code: time.strftime(code) for code in TIME_CODE.findall(template)}
