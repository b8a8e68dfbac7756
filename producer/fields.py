"""Job fields typed as text: in flags, and in the cells of a table."""

import inspect
import json
from pathlib import Path
from typing import Any

import typer

from tokenspool.schemas.errors import InvalidJob, SetupError
from tokenspool.schemas.flags import Command, as_flags, flag
from tokenspool.schemas.job import PROMPT_FIELDS, Job

_TEXTS = {"prompt", "regex", "grammar", "logprobs_mode", "reasoning_effort", "cache_salt"}
_LISTS = {"stop", "stop_token_ids", "candidates", "include"}
_OBJECTS = {"chat_template_kwargs", "logit_bias", "json_schema", "tools", "tool_choice"}
_FROM_FILES = {"json_schema", "tools"}  # Their flags take @FILE.
_SWITCHES = {name for name, field in Job.model_fields.items() if field.annotation is bool}


def parse_field(name: str, *texts: str) -> Any:
    """The value that was meant. A list is one JSON array, or its items one by one."""
    if name in _TEXTS:
        return texts[0]
    if name == "tool_choice" and not texts[0].lstrip().startswith(("{", '"')):
        return _tool_choice(texts[0].strip())
    if name not in _LISTS:
        return _json(name, texts[0].lower() if name in _SWITCHES else texts[0])
    if len(texts) == 1:
        try:
            if isinstance(items := json.loads(texts[0]), list) and items:
                return items
        except (ValueError, RecursionError):
            pass
        if name == "candidates" and "," in texts[0]:
            raise InvalidJob('"candidates" has one item, with a comma; write ["yes", "no"]')
    if name in ("stop", "candidates"):
        return list(texts)
    items = [item.strip() for text in texts for item in text.split(",")]
    return items if name == "include" else [_json(name, item) for item in items]


def _tool_choice(word: str) -> Any:
    """Any word but the three modes is the name of a function."""
    if word in ("none", "auto", "required"):
        return word
    return {"type": "function", "function": {"name": word}}


def _json(name: str, text: str) -> Any:
    try:
        return float(text) if text.startswith((".", "-.")) else json.loads(text)
    except (ValueError, RecursionError):
        kind = "JSON" if name in (*_OBJECTS, *PROMPT_FIELDS) else "a number"
        kind = "true or false" if name in _SWITCHES else kind
        raise InvalidJob(f'"{name}" should be {kind}, got {text!r:.60}') from None


def as_chat(fields: dict[str, Any], system: str | None) -> dict[str, Any]:
    """Send the prompt as a user's message, after `system` unless the job has its own."""
    fields = dict(fields)
    if "prompt" in fields and "messages" not in fields:
        fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
    match fields.get("messages"):
        case [{"role": role}, *_] as messages if system is not None and role != "system":
            fields["messages"] = [{"role": "system", "content": system}, *messages]
    return fields


def refuse_typed_newline(flag: str, text: str | None, way_out: str) -> None:
    """A shell leaves `\\n` as two characters, and we cannot tell which was meant."""
    if text and "\\n" in text:
        raise SetupError(
            f"{flag} holds a backslash and an n; for a newline, quote it as $'\\n', and for those"
            f" two characters, {way_out}"
        )


def text_of_file(flag: str, path: Path) -> str:
    try:
        return path.expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"{flag}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{flag}: {path} is not UTF-8; save it as that") from None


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
            fields[name] = parse_field(name, *(value if name in _LISTS else [value]))
    if fields.get("stop") == list(given.get("stop") or ()):  # A JSON array has escapes of its own.
        for text in fields["stop"]:
            refuse_typed_newline("--stop", text, "give a JSON array")
    return fields


def _flag(name: str) -> inspect.Parameter:
    kind: Any = str
    metavar, help = "<number>", Job.model_fields[name].description
    spelling = name.replace("_", "-")
    if name in _SWITCHES:
        kind = bool
        if Job.model_fields[name].default:
            spelling += f"/--no-{spelling}"
    elif name in _LISTS:
        kind, metavar, help = list[str], "<str>", f"{help} Repeatable."
    elif name == "tool_choice":
        metavar, help = "<str>", "none, auto, required, or the name of the function to call."
    elif name in _TEXTS:
        metavar = "<str>"
    elif name in _OBJECTS:
        metavar = "<json|@file>" if name in _FROM_FILES else "<json>"
    option = typer.Option(f"--{spelling}", help=help, metavar=metavar)
    return flag(name, kind | None, None, option)


def job_flags(command: Command) -> Command:
    """Replace a Typer command's `fields` with a flag for each job field but the prompt."""
    flags = [_flag(name) for name in Job.model_fields if name not in PROMPT_FIELDS]
    return as_flags("fields", flags, _gather)(command)
