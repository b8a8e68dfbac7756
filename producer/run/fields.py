"""Job fields typed as text: in flags, and in the cells of a table."""

import json
from pathlib import Path
from typing import Any

from tokenspool.schemas.errors import InvalidJob, SetupError
from tokenspool.schemas.job import PROMPT_FIELDS
from tokenspool.schemas.pooling import KINDS

TEXTS = {"prompt", "regex", "grammar", "logprobs_mode", "reasoning_effort", "cache_salt", "adapter"}
TEXTS |= {"kind", "input", "query", "prompt_name"}
LISTS = {"stop", "stop_token_ids", "candidates", "include", "allowed_token_ids", "bad_words"}
LISTS |= {"documents"}
OBJECTS = {"chat_template_kwargs", "logit_bias", "json_schema", "tools", "tool_choice"}
FIELDS = {
    name: field for kind in [*KINDS.values()][::-1] for name, field in kind.model_fields.items()
}
SWITCHES = {name for name, field in FIELDS.items() if field.annotation is bool}


def parse_field(name: str, *texts: str) -> Any:
    """The value that was meant. A list is one JSON array, or its items one by one."""
    if name in TEXTS:
        return texts[0]
    if name == "tool_choice" and not texts[0].lstrip().startswith(("{", '"')):
        return _tool_choice(texts[0].strip())
    if name not in LISTS:
        return _json(name, texts[0].lower() if name in SWITCHES else texts[0])
    if len(texts) == 1:
        try:
            if isinstance(items := json.loads(texts[0]), list) and items:
                return items
        except (ValueError, RecursionError):
            pass
        if name == "candidates" and "," in texts[0]:
            raise InvalidJob('"candidates" has one item, with a comma; write ["yes", "no"]')
        if name == "documents":
            raise InvalidJob.about(name, 'should be a JSON array of texts, such as ["a", "b"]')
    if name in ("stop", "candidates", "bad_words"):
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
        kind = "JSON" if name in (*OBJECTS, *PROMPT_FIELDS) else "a number"
        kind = "true or false" if name in SWITCHES else kind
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


def text_of_file(flag: str, path: Path) -> str:
    try:
        return path.expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise SetupError(f"{flag}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{flag}: {path} is not UTF-8; save it as that") from None
