"""Constrained rows: schemas that invite an endless output, and outputs that were cut short."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tokenspool.producer.batch.rows import Answer, Row, endings, failure
from tokenspool.producer.terminal import tell
from tokenspool.schemas.job import Job
from tokenspool.schemas.json_schema import Schema, subschemas

_CLOSING = {"additionalProperties", "unevaluatedProperties", "maxProperties", "propertyNames"}
_CUTS = {"length": "max_tokens or the context", "time_limit": "time_limit"}


def watching_schemas(rows: Iterable[Row], *watchers: Callable[[Schema], None]) -> Iterator[Row]:
    """The rows, with one warning if any schema is open. `watchers` get each schema as it comes."""
    last, warned = None, False
    for row in rows:
        if row.jobs and (schema := row.jobs[0].json_schema) is not None and schema != last:
            last, warned = schema, warned or warn_if_open(schema)
            for watcher in watchers:
                watcher(schema)
        yield row


def warn_if_open(schema: Schema) -> bool:
    for path, each in subschemas(schema):
        if "properties" in each and not _CLOSING & each.keys():
            tell(
                f"warning: the JSON Schema allows other keys at {path}, and a model may invent "
                'them until it is cut off; add "additionalProperties": false there'
            )
            return True
    return False


def is_constrained(job: Job) -> bool:
    return not (job.json_schema is None and job.regex is None and job.grammar is None)


def is_cut_short(job: Job, answer: Answer) -> bool:
    return not answer.get("error") and any(_cut_by(job, each) for each in endings(answer))


def judged(job: Job, answer: Answer, parse: bool) -> Answer:
    """The answer, with the error `incomplete_output` if it was cut short before it was of any use.

    With `parse`, its JSON becomes `parsed`. OpenAI's format has a place for neither.
    """
    if "response" in answer or not (is_constrained(job) or job.tools or job.wants_reasoning):
        return answer
    if "samples" in answer:
        samples = [judged(job, sample, parse) for sample in answer["samples"]]
        errors = [{"error": sample["error"]} for sample in (answer, *samples) if "error" in sample]
        return {"samples": samples, **(errors[0] if errors else {})}
    if "error" in answer:
        return answer
    if cause := _cut_by(job, answer):
        return answer | failure("incomplete_output", f"the output was cut short by {cause}")
    if job.json_schema is None or not parse:
        return answer
    try:
        return answer | {"parsed": json.loads(answer["text"])}
    except (ValueError, RecursionError) as error:  # Such as an integer of 5,000 digits.
        return answer | failure("incomplete_output", f"the output cannot be parsed: {error}")


def _cut_by(job: Job, output: Mapping[str, Any]) -> str | None:
    cause = _CUTS.get(output["finish_reason"])
    if output.get("tool_calls"):  # A call is reported only once it is whole.
        return None
    if not is_constrained(job):
        only_thought = output.get("reasoning") and not output["text"]
        return cause if only_thought or (job.tools and job.offer.mode == "required") else None
    if job.json_schema is None or "text" not in output:
        return cause
    if cause:  # The limit may have fallen just after the end. Only a number could have gone on.
        return None if _is_json(output["text"]) and not output["text"][-1].isdigit() else cause
    if (job.stop or job.stop_token_ids) and not _is_json(output["text"]):
        return "a stop string or token"
    return None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
