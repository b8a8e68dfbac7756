"""Tool calls that are written as JSON. Each reader raises `ValueError` for a malformed one.

Arguments are passed on as the model wrote them. Decoding and encoding them again could change a
number, such as 1e999 or one with thirty digits.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from tokenspool.schemas.tools import Function

Functions = Mapping[str, Function]
Groups = Mapping[str, Any]  # What the named groups of a call's markers matched.


class Call(NamedTuple):
    name: str
    arguments: str  # A JSON object.


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_CHECKER = json.JSONDecoder(parse_constant=_refuse, parse_int=str, parse_float=str)
_SPACE = re.compile(r"[ \t\r\n]*")
_SEPARATORS = re.compile(r"[ \t\r\n,:;]*")
_OPEN_STRING = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*+"')
_NAMED = re.compile(r"\s*([^\s\[]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)


def json_at(text: str, start: int = 0) -> tuple[str, int]:
    """The JSON value that comes next, as it is written, and where it ends."""
    start = _skip(_SPACE, text, start)
    _, end = _CHECKER.raw_decode(text, start)
    return text[start:end], end


def json_object(text: str) -> str:
    value, end = json_at(text)
    if not value.startswith("{") or text[end:].strip():
        raise ValueError("not one JSON object")
    return value


def in_json_string(body: str) -> bool:
    """Whether the text ends inside a string. No JSON string goes on past a line."""
    return bool(_OPEN_STRING.match(body.rpartition("\n")[2]))


def read_objects(groups: Groups, body: str, functions: Functions) -> list[Call]:
    """`{"name": ..., "arguments": ...}`: one, several, or an array of them."""
    if body.lstrip().startswith("["):
        array, end = json_at(body)
        body = array[1:-1] + body[end:]
    return [_read_object(each) for each in _values(body)]


def read_named(groups: Groups, body: str, functions: Functions) -> list[Call]:
    """Mistral's later form, `name[ARGS]{...}`."""
    if not (match := _NAMED.fullmatch(body)):
        raise ValueError("not a name and arguments")
    return [Call(match[1], json_object(match[2]))]


def read_arguments(groups: Groups, body: str, functions: Functions) -> list[Call]:
    """The opening marker has named the function."""
    return [Call(groups["name"], json_object(body))]


def _read_object(text: str) -> Call:
    values = [*_values(json_object(text)[1:-1])]
    members = dict(zip(map(json.loads, values[::2]), values[1::2], strict=True))
    name = json.loads(members.pop("name", "null"))
    arguments = members.get("arguments") or members.get("parameters")
    if not isinstance(name, str) or (arguments is None and members.keys() - {"id", "type"}):
        raise ValueError("not a name and arguments")
    if arguments and arguments.startswith('"'):  # Some models encode them twice.
        arguments = json.loads(arguments)
    return Call(name, json_object(arguments or "{}"))


def _values(text: str) -> Iterator[str]:
    at = 0
    while (at := _skip(_SEPARATORS, text, at)) < len(text):
        value, at = json_at(text, at)
        yield value


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
