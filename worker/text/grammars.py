"""A job's constraint as a grammar for llguidance, and llguidance's errors in a user's words."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llguidance

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import CONSTRAINT_FIELDS, Job
from tokenspool.schemas.json_schema import Schema
from tokenspool.worker.text.schemas import enforceable, find_fault

# Given free whitespace, a small model may write nothing else. A schema's `x-guidance` overrides.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise \u may be followed only by a control character's code, so a model that sets out to write
# "m\u00b3" is forced into "m\u0003".
JSON_LAYOUT["json_allow_general_unicode_escapes"] = True

# What a user can do about it, by a part of llguidance's message.
_REMOVE = "remove it, and check the output for it afterwards"
WAYS_OUT = {
    '"uniqueItems"': "remove it (in pydantic, use a list for a set), and drop repeats afterwards",
    '"propertyNames"': 'give the keys as an "enum" of strings or as a "pattern"',
    "Unimplemented keys": _REMOVE,
    "min/maxProperties": _REMOVE,
    "oneOf constraints": 'use "anyOf"',
    "look-around": "write the pattern without it, or remove the pattern",
    "backreferences": "write the pattern without them, or remove the pattern",
    "not disjoint": 'let no key match two of the "patternProperties"',
}
DEAD_END = (
    "it allowed the output so far, but nothing can complete that. Look for a part that nothing"
    ' matches, such as "patternProperties" that leave no key beyond those named in "properties"'
)


def constraint_field(job: Job) -> str | None:
    for name in CONSTRAINT_FIELDS:
        if getattr(job, name) is not None:
            return name
    return None


def compile_grammar(job: Job, field: str, tokens: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    """A matcher at the start of the constraint in the job's `field`."""
    with compiling(field):
        if job.json_schema is not None:
            return compile_schema(enforceable(job.json_schema), '"json_schema"', tokens)
        return llguidance.LLMatcher(tokens, grammar_of(job), log_level=0)


def grammar_of(job: Job) -> str:
    if job.json_schema is not None:
        return _schema_grammar(enforceable(job.json_schema))
    if job.regex is not None:
        return llguidance.grammar_from("regex", job.regex)
    return llguidance.grammar_from("grammar", job.grammar or "")


@contextmanager
def compiling(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidJob:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidJob(f'"{field}" cannot be compiled: {error}') from None


def explain(field: str, error: str) -> str:
    """Why a matcher cannot go on, from its own account."""
    cause = DEAD_END if error.startswith("NoExtensionBias") else _cause(error)
    return f'"{field}" cannot be followed: {cause}'


def compile_schema(
    schema: Schema, what: str, tokens: llguidance.LLTokenizer
) -> llguidance.LLMatcher:
    """Given what `enforceable` has made of it. `what` names it in an error."""
    matcher = llguidance.LLMatcher(tokens, _schema_grammar(schema), log_level=0)
    if not matcher.is_error():
        return matcher
    cause = _cause(matcher.get_error())
    way_out = next((f"; {advice}" for sign, advice in WAYS_OUT.items() if sign in cause), "")
    place = find_fault(schema)
    raise InvalidJob(f"{what} cannot be enforced at {place:.200}: {cause}{way_out}")


def _schema_grammar(schema: Schema) -> str:
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), JSON_LAYOUT)


def _cause(error: str) -> str:
    return " ".join(error.partition("<state>")[0].split())[:400]
