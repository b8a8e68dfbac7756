"""Checking a whole output against its schema, for all that a grammar cannot enforce."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from tokenspool.schemas.errors import InvalidJob, first_line
from tokenspool.schemas.job import Job
from tokenspool.schemas.json_schema import Schema, subschemas
from tokenspool.worker.text.json_schemas import ANNOTATIONS, enforceable, grammar_error
from tokenspool.worker.text.replies.calls import Call

Validate = Callable[[Any], None]  # Raises `ValueError` for a value that does not fit.


class Validators(NamedTuple):
    answer: Validate | None
    arguments: dict[str, Validate]  # Of each strict function.

    def fault_in(self, text: str, calls: Iterable[Call]) -> str | None:
        """A reply has calls, or else an answer."""
        checks = [
            (f"the arguments of {name} break its schema", self.arguments.get(name), arguments)
            for name, arguments in calls
        ] or [('the output breaks "json_schema"', self.answer, text)]
        for message, validate, written in checks:
            try:
                if validate:
                    validate(json.loads(written))
            except (ValueError, RecursionError) as error:
                path = "/".join(["#", *map(str, getattr(error, "instance_path", ()))])
                return f"{message} at {path:.200}: {first_line(error):.200}"
        return None


def validators_for(job: Job, format: int) -> Validators | None:
    functions = job.offer.functions.values() if job.tools else ()
    arguments = {
        each.name: _validator(each.parameters, f'"tools": the parameters of {each.name}', format)
        for each in functions
        if each.strict
    }
    if job.json_schema is not None:
        return Validators(_validator(job.json_schema, '"json_schema"', format), arguments)
    return Validators(None, arguments) if arguments else None


def _validator(schema: Schema, what: str, format: int) -> Validate:
    import jsonschema_rs as library  # Only a job with a schema needs it.

    rules = json.loads(json.dumps(schema))
    for _, each in subschemas(rules):
        for keyword in ANNOTATIONS & each.keys():  # People put anything in these.
            del each[keyword]
    # Many a schema is written to an older draft, and does not say so.
    drafts: list[Any] = [library.validator_for, library.Draft7Validator, library.Draft4Validator]
    errors: list[Exception] = []
    for draft in drafts:
        try:
            validate: Validate = draft(rules, validate_formats=False, retriever=_no_fetch).validate
        except (ValueError, library.ReferencingError) as error:
            errors.append(error)
        else:
            return validate
    # It follows no draft. That will do if the grammar alone enforces all that it says.
    with suppress(TypeError, ValueError):
        strict = enforceable(schema, format)
        strict["x-guidance"]["lenient"] = False
        if not grammar_error(strict):
            return lambda value: None
    raise InvalidJob(f"{what} is not a valid JSON Schema: {first_line(errors[0]):.300}")


def _no_fetch(uri: str) -> NoReturn:
    raise ValueError("a reference must stay within its schema")
