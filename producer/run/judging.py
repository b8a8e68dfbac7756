"""Outputs that are of no use to a table: cut short, or with a value that it cannot hold."""

import json
from collections.abc import Mapping
from typing import Any

from tokenspool.producer.run.rows import Answer, endings, failure
from tokenspool.producer.run.writers.shapes import Shape, holds
from tokenspool.schemas.faults import finite_float
from tokenspool.schemas.job import Job
from tokenspool.schemas.pooling import AnyJob

_CUTS = {"length": "max_tokens or the context", "time_limit": "time_limit"}


def judged(job: AnyJob, answer: Answer, parse: bool, column: Shape = "json") -> Answer:
    """The answer, with the error `incomplete_output` if it was cut short before it was of any use.

    With `parse`, its JSON becomes `parsed`, which must fit that `column`.
    """
    if "samples" in answer:
        samples = [judged(job, sample, parse, column) for sample in answer["samples"]]
        errors = [{"error": sample["error"]} for sample in (answer, *samples) if "error" in sample]
        return {"samples": samples, **(errors[0] if errors else {})}
    if answer.get("error") or not isinstance(job, Job):
        return answer
    for output in endings(answer):
        if cause := _cut_by(job, output):
            return answer | failure("incomplete_output", f"the output was cut short by {cause}")
    if job.json_schema is None or not parse or answer.get("tool_calls"):
        return answer
    try:
        parsed = json.loads(answer["text"], parse_float=finite_float)
    except (ValueError, RecursionError) as error:  # Such as an integer of 5,000 digits.
        return answer | failure("invalid_output", f"the output cannot be parsed: {error}")
    if not holds(column, parsed):
        cause = "its column's type cannot hold the output, as with an integer past 64 bits"
        return answer | failure("invalid_output", cause)
    return answer | {"parsed": parsed}


def _cut_by(job: Job, output: Mapping[str, Any]) -> str | None:
    cause, text = _CUTS.get(output["finish_reason"]), output.get("text", "")
    if output.get("tool_calls") or job.max_tokens == 0 or job.candidates:
        return None  # A call is reported only once it is whole.
    if job.constraint is None:
        # A chat's thinking is not in its text, whether or not it is reported.
        only_thought = not text and (job.messages is not None or output.get("reasoning"))
        return cause if only_thought or (job.tools and job.offer.mode == "required") else None
    if job.json_schema is None:
        return cause
    if cause:  # The limit may have fallen just after the end. Only a number could have gone on.
        return None if _is_json(text) and not text[-1].isdigit() else cause
    if (job.stop or job.stop_token_ids) and not _is_json(text):
        return "a stop string or token"
    return None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
