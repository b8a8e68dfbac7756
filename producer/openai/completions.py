"""/v1/completions: its request as jobs, and their output as its answer."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from tokenspool.producer.openai.logprobs import completion_logprobs
from tokenspool.producer.openai.request import MAX_CHOICES, Request
from tokenspool.producer.openai.response import Response
from tokenspool.schemas.chunk import Chunk, Result
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FIRST_FORMAT
from tokenspool.schemas.job import CONSTRAINT_FIELDS, Alternatives, Job

DEFAULT_TOKENS = 16  # OpenAI's default for `max_tokens` here.
_FalseAsAbsent = BeforeValidator(lambda value: None if value is False else value)


class CompletionRequest(Request):
    prompt: Any = None  # Text, token ids, or a list of either.
    echo: bool = False
    logprobs: Annotated[Alternatives | None, _FalseAsAbsent] = None

    def prompts(self) -> list[dict[str, Any]]:
        prompt = self.prompt
        is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_list else [prompt]
        if (choices := len(prompts) * self.n) > MAX_CHOICES:
            complaint = f'and "n" make {choices:,} choices; the limit is {MAX_CHOICES:,}'
            raise InvalidJob.about("prompt", complaint)
        if not all(isinstance(each, str | list) and each for each in prompts):
            complaint = "must be text, token ids or a list of either, and none of it empty"
            raise InvalidJob.about("prompt", complaint)
        return [{"prompt" if type(each) is str else "prompt_token_ids": each} for each in prompts]

    def own_fields(
        self, sampling: dict[str, Any], defaults: Mapping[str, Any], format: int
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {"echo": self.echo, "include": []}
        # A constraint ends the output by itself, and half of one is of no use.
        if format == FIRST_FORMAT or not sampling.keys() & CONSTRAINT_FIELDS:
            fields["max_tokens"] = sampling.get("max_tokens", DEFAULT_TOKENS)
        if self.logprobs is not None:
            for side in ("", "prompt_") if self.echo else ("",):
                fields |= {f"{side}logprobs": True, f"{side}top_logprobs": self.logprobs}
                fields["include"] += [f"{side}token_ids", f"{side}pieces"]
        return fields


class CompletionResponse(Response):
    id_prefix, body_object, event_object = "cmpl-", "text_completion", "text_completion"

    def _content(self, index: int, output: Chunk | Result) -> dict[str, Any]:
        job, start = self._request.jobs[index], self._lengths.get(index, 0)
        logprobs = completion_logprobs(self._as_asked(output, job), start) if job.logprobs else None
        content = {"text": (output.prompt or "") + output.text, "logprobs": logprobs}
        return content | self._request.reports.of_prompt(output)

    def _as_asked(self, output: Chunk | Result, job: Job) -> Chunk | Result:
        """Without the scores of the prompt that only vLLM's `prompt_logprobs` has asked for."""
        if self._request.reports.prompt_logprobs is None:
            return output
        if not job.echo:
            return output.model_copy(update={"prompt_pieces": None})
        tops = [top and top[: job.top_logprobs] for top in output.prompt_top_logprobs or ()]
        return output.model_copy(update={"prompt_top_logprobs": tops})
