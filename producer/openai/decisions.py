"""/v1/decisions: each question becomes a job that scores the possible answers as candidates."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from tokenspool.producer.client.affinity import with_affinity
from tokenspool.producer.openai.dialect import Dialect, Options
from tokenspool.producer.openai.request import Translation, jobs_of
from tokenspool.producer.openai.responses.builder import usage
from tokenspool.producer.openai.responses.items import as_messages, read_items, texts_in
from tokenspool.schemas.chunk import Result
from tokenspool.schemas.content import Part, images_in, joined
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Many
from tokenspool.schemas.submission import OPTION_NAMES

MAX_QUESTIONS = 400
MAX_ANSWERS = 255
# The reply is begun for the model, so that its next words are the answer and not its thinking.
_REPLY = {"role": "assistant", "content": "Answer:"}


class Choice(Options):
    value: str | bool
    description: str | None = None


class Level(Options):
    label: str
    description: str | None = None


class Question(Options):
    type: Literal["predicate", "choice", "score"]
    instructions: Any = Field(description="Text, or a list of parts.")
    name: str | None = None
    choices: Many[Choice] = Field(default=[], max_length=MAX_ANSWERS)
    levels: Many[Level] = Field(default=[], max_length=MAX_ANSWERS)

    def job_fields(self, messages: list[dict[str, Any]], index: int) -> dict[str, Any]:
        """The question follows the input, so that all the jobs share that as their prefix."""
        asked = "\n".join(texts_in(self.instructions, "questions", index))
        subject = "input" if any(images_in(messages)) else "text"
        lines = [f"Question about the {subject} above: {asked}"]
        if self.type == "predicate":
            answers = ["Yes", "No"]
            lines.append("Answer Yes or No.")
        else:
            described = self._described_answers(index)
            answers = [*described]
            lines.append("Answer with exactly one of these:")
            lines += (f"- {a}: {note}" if note else f"- {a}" for a, note in described.items())
        *before, last = messages
        content: str | list[Part] = "\n".join(lines)
        if last["role"] == "user":  # Some chat templates refuse two turns of the user's in a row.
            messages, content = before, joined([last["content"], content])
        messages = [*messages, {"role": "user", "content": content}, _REPLY]
        return {"messages": messages, "candidates": [" " + each for each in answers]}

    def _described_answers(self, index: int) -> dict[str, str | None]:
        """Each is written as JSON. Then none is the start of another, and true is not "true"."""
        options: list[tuple[object, str | None]]
        if self.type == "choice":
            field, options = "choices", [(each.value, each.description) for each in self.choices]
        else:
            field, options = "levels", [(each.label, each.description) for each in self.levels]
        described = {json.dumps(value, ensure_ascii=False): note for value, note in options}
        if not 2 <= len(described) == len(options):
            complaint = f'needs 2 to {MAX_ANSWERS} "{field}", all different'
            raise InvalidJob.about("questions", complaint, index)
        return described

    def decided(self, shares: list[float]) -> dict[str, Any]:
        """`shares` are the probabilities of its job's candidates."""
        answer: dict[str, Any] = {"type": self.type, "name": self.name}
        if self.type == "predicate":
            return answer | {"probability": shares[0]}
        options: list[dict[str, Any]]
        if self.type == "choice":
            options = [{"value": each.value} for each in self.choices]
            answer["choice"] = self.choices[shares.index(max(shares))].value
        else:
            options = [{"value": i, "label": each.label} for i, each in enumerate(self.levels)]
            answer["score"] = sum(value * share for value, share in enumerate(shares))
        listed = [each | {"probability": p} for each, p in zip(options, shares, strict=True)]
        return answer | {"confidence": max(shares), "probabilities": listed}


class DecisionsRequest(Dialect):
    ignored = ("safety_identifier", "prompt_cache_options")
    extras = (*OPTION_NAMES, "prompt_cache_key", "adapter", "cache_salt", "chat_template_kwargs")

    input: Any = Field(description="Text, or a list of items.")
    questions: Many[Question] = Field(min_length=1, max_length=MAX_QUESTIONS)

    def translate(self) -> Translation:
        if not (messages := as_messages(read_items(self.input))):
            raise InvalidJob.about("input", "is empty")
        chat = self.as_chat({"messages": messages})
        [job] = chat.jobs
        shared = job.model_dump(include={"adapter", "cache_salt", "chat_template_kwargs"})
        own = (each.job_fields(job.messages or [], i) for i, each in enumerate(self.questions))
        # The key is made of the input alone, so that every question goes to the same worker.
        return Translation(self.model, jobs_of(shared, own), with_affinity(chat.options, job))

    def body(self, results: Sequence[Result]) -> dict[str, Any]:
        pairs = zip(self.questions, results, strict=True)
        answers = [question.decided(result.candidate_probs or []) for question, result in pairs]
        return {"model": self.model, "answers": answers, "usage": usage(results, results[0])}
