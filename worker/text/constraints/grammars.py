"""A job's constraint as a grammar for llguidance, and llguidance's errors in a user's words."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager

import llguidance

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FIRST_FORMAT
from tokenspool.schemas.job import Job
from tokenspool.schemas.json_schema import Schema
from tokenspool.worker.text.constraints.closing import closed
from tokenspool.worker.text.constraints.key_order import in_any_order
from tokenspool.worker.text.constraints.lark import Lark
from tokenspool.worker.text.json_schemas import FaultSearch, enforceable, grammar_error, loosened

DEAD_END = (
    "it allowed the output so far, but nothing can complete that. Look for a part that nothing"
    ' matches, such as "patternProperties" that leave no key beyond those named in "properties"'
)


def compile_grammar(
    job: Job, field: str, format: int, tokens: llguidance.LLTokenizer
) -> llguidance.LLMatcher:
    """A matcher at the start of the constraint in the job's `field`."""
    with compiling(field):
        return llguidance.LLMatcher(tokens, grammar_of(job, format), log_level=0)


def grammar_of(job: Job, format: int) -> str:
    if job.regex is not None:
        return llguidance.grammar_from("regex", job.regex)
    if job.json_schema is None:
        return llguidance.grammar_from("grammar", job.grammar or "")
    schema = compilable(job.json_schema, '"json_schema"', format, close=format != FIRST_FORMAT)
    if expression := in_any_order(lark := Lark({}), schema):
        grammar = lark.grammar(expression, None)
        if not llguidance.LLMatcher.validate_grammar(grammar):
            return grammar
    return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))


def compilable(schema: Schema, what: str, format: int, close: bool) -> Schema:
    """As much of the schema as llguidance can enforce. `what` names it in an error."""
    if close and not grammar_error(strictest := closed(enforceable(schema, format))):
        return strictest
    loosest = loosened(enforceable(schema, format))
    if error := grammar_error(loosest):
        place, _ = FaultSearch().innermost(loosest, error)
        raise InvalidJob(f"{what} cannot be enforced at {place:.200}: {_cause(error)}")
    if close and not grammar_error(strictest := closed(copy.deepcopy(loosest))):
        return strictest
    return loosest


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


def _cause(error: str) -> str:
    return " ".join(error.partition("<state>")[0].split())[:400]
