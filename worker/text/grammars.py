"""A job's constraint as a grammar for llguidance, and llguidance's errors in a user's words."""

import json
from typing import Any

import llguidance

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Job

# Given free whitespace, a small model may write nothing else. A schema's `x-guidance` overrides.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def compile_grammar(job: Job, field: str, tokens: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    """A matcher at the start of the constraint in the job's `field`."""
    try:
        if job.json_schema is not None:
            schema = json.dumps(job.json_schema, allow_nan=False)
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, JSON_LAYOUT)
        elif job.regex is not None:
            grammar = llguidance.grammar_from("regex", job.regex)
        else:
            grammar = llguidance.grammar_from("grammar", job.grammar or "")
        return llguidance.LLMatcher(tokens, grammar, log_level=0)
    except (TypeError, ValueError) as error:
        raise InvalidJob(f'"{field}" cannot be compiled: {error}') from None


def explain(field: str, error: str) -> str:
    """Why a matcher cannot go on, from its own account."""
    cause = " ".join(error.partition("<state>")[0].split())
    return f'"{field}" cannot be followed: {cause:.400}'
