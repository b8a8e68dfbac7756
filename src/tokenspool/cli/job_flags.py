"""A flag for each job field."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from tokenspool.cli.flags import Command, as_flags, flag
from tokenspool.producer.run.fields import (
    FIELDS,
    LISTS,
    OBJECTS,
    SWITCHES,
    TEXTS,
    parse_field,
    text_of_file,
)
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.job import PROMPT_FIELDS, Job

_FROM_FILES = {"json_schema", "tools"}  # Their flags take @FILE.


def refuse_typed_newline(flag: str, text: str | None, way_out: str) -> None:
    """A shell leaves `\\n` as two characters, and we cannot tell which was meant."""
    if text and "\\n" in text:
        raise SetupError(
            f"{flag} holds a backslash and an n; for a newline, quote it as $'\\n', and for those"
            f" two characters, {way_out}"
        )


def _json_in(flag: str, path: Path) -> Any:
    """Only a flag may name a file. A cell that could would read files for a table's author."""
    try:
        return json.loads(text_of_file(flag, path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{flag}: {path} is not JSON: {error}") from None


def _gather(given: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, bool):
            fields[name] = value
        elif name in _FROM_FILES and value and value.startswith("@"):
            fields[name] = _json_in("--" + name.replace("_", "-"), Path(value[1:]))
        elif value is not None:
            fields[name] = parse_field(name, *(value if name in LISTS else [value]))
    if fields.get("stop") == list(given.get("stop") or ()):  # A JSON array has escapes of its own.
        for text in fields["stop"]:
            refuse_typed_newline("--stop", text, "give a JSON array")
    return fields


def _flag(name: str) -> inspect.Parameter:
    kind: Any = str
    metavar, help = "<number>", FIELDS[name].description
    spelling = name.replace("_", "-")
    if name in SWITCHES:
        kind = bool
        if FIELDS[name].default:
            spelling += f"/--no-{spelling}"
    elif name in LISTS:
        kind, metavar, help = list[str], "<str>", f"{help} Repeatable."
    elif name == "tool_choice":
        metavar, help = "<str>", "none, auto, required, or the name of the function to call."
    elif name == "kind":
        metavar, help = "<str>", "generate, embed or rerank."
    elif name in TEXTS:
        metavar = "<str>"
    elif name in OBJECTS:
        metavar = "<json|@file>" if name in _FROM_FILES else "<json>"
    option = typer.Option(f"--{spelling}", help=help, metavar=metavar)
    return flag(name, kind | None, None, option)


def job_flags(*more: str) -> Callable[[Command], Command]:
    """Replace a Typer command's `fields` with a flag for each job field but the prompt."""
    flags = [_flag(name) for name in (*Job.model_fields, *more) if name not in PROMPT_FIELDS]
    return as_flags("fields", flags, _gather)
