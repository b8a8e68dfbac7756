"""A response template, transformers' description of a model's replies, as a `Syntax`.

transformers compiles the markers and parses each call. Its streaming parser is not used: that
closes a call which was cut off, and neither keeps a malformed one's text nor can go on after it.

What it imports from transformers is private, and a release may rename it. So this file is imported
only for a model that has a template.
"""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing.content_parsers import TYPED_STRUCTURED_PARSERS, process_field
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplateField,
    load_response_template,
)

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.worker.text.replies.calls import Call, Functions, Groups, InJsonString, json_object
from tokenspool.worker.text.replies.scanner import Region
from tokenspool.worker.text.replies.syntaxes import Syntax, Thinking, tags_in
from tokenspool.worker.text.replies.xml_calls import as_json, parameter

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# A pattern that is only escaped text, with perhaps some whitespace on either side.
_PLAIN_PATTERN = re.compile(r"(?:\\s\*)?((?:\\\W|[^\\.^$*+?{}\[\]|()])+)(?:\\s\*)?")


def read_response_template(path: str) -> dict[str, Any]:
    """The file of `--response-template`, checked."""
    try:
        spec: dict[str, Any] = json.loads(Path(path).expanduser().read_bytes())
        if not template_syntax(spec, "").regions:
            raise ValueError('no field named "tool_calls" or "reasoning_content" has an "open"')
    except OSError as error:
        raise SetupError(f"--response-template: cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, RecursionError) as error:
        cause = first_line(error)
        raise SetupError(f"--response-template: {path} is no response template: {cause}") from None
    return spec


def template_syntax(spec: dict[str, Any], chat_template: str) -> Syntax:
    """Raises `ValueError` for a faulty one. A field that we have no key for stays in the text."""
    template = load_response_template(spec)
    fields, regions, thinking = template.fields, [], tags_in(chat_template)
    thought = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
    if thought and thought.open_re and thought.close_re:
        if not (thinking and thought.close_re.search(thinking.close)):
            open = _literal(thought.open_literals, thought.open_re.pattern)
            close = _literal(thought.close_literals, thought.close_re.pattern)
            thinking = Thinking(open, close) if open and close else None
        if not thinking:
            regions.append(_region("reasoning", thought))
    if thinking:
        regions.append(thinking.region)
    if (calls := fields.get("tool_calls")) and calls.open_re:
        quoted = InJsonString() if calls.content == "json" else None
        regions.append(_region("call", calls)._replace(read=partial(_read, calls), quoted=quoted))
    if regions and (content := fields.get("content")):
        if content.open_re:
            regions += [_region("text", content), Region("markup", template.start_anchor_re)]
        elif content.close_re:
            regions.append(Region("markup", content.close_re))
    return Syntax(tuple(regions), None, thinking, template.start_anchor_re)


def _literal(literals: list[str] | None, pattern: str) -> str | None:
    if literals:
        return literals[0] if len(literals) == 1 else None
    plain = _PLAIN_PATTERN.fullmatch(pattern)
    return re.sub(r"\\(\W)", r"\1", plain[1]) if plain else None


def _region(kind: Any, field: ResponseTemplateField) -> Region:
    return Region(
        kind,
        field.open_re,
        field.close_re,
        ends_with_turn=not field.close_re or bool(field.close_re.fullmatch("")),
        open_may_grow=not field.open_literals or field.open_literal_can_extend,
    )


def _read(
    field: ResponseTemplateField, groups: Groups, body: str, functions: Functions
) -> list[Call]:
    captures = {name: text for name, text in groups.items() if text is not None}
    try:
        value = process_field(body, field, captures)
    except (KeyError, TypeError, AttributeError) as error:  # It lacks what `transform` picks out.
        raise ValueError(error) from None
    # Only some notations tell the string "5" from the number.
    typed = field.content in TYPED_STRUCTURED_PARSERS or "value_parser_by" in field.content_args
    return [_call(each, functions, typed) for each in (value if type(value) is list else [value])]


def _call(value: Any, functions: Functions, typed: bool) -> Call:
    match value.get("function", value) if isinstance(value, dict) else None:
        case {"name": str(name), "arguments": str(text)}:
            return Call(name, json_object(text))
        case {"name": str(name), "arguments": dict(arguments)} if name in functions:
            root = functions[name].parameters
            for key, each in arguments.items():
                if isinstance(each, str) and not typed:
                    arguments[key] = json.loads(as_json(each, parameter(root, key), root))
            return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    raise ValueError("not a name and arguments")
