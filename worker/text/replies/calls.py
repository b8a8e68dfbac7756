"""Tool calls that are written as JSON. Each reader raises `ValueError` for a malformed one.

Arguments are passed on as the model wrote them. Decoding and encoding them again could change a
number, such as 1e999 or one with thirty digits.
"""

import base64
import hashlib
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


_CHECKER = json.JSONDecoder(parse_constant=_refuse, parse_int=str, parse_float=str, strict=False)
_SPACE = re.compile(r"[ \t\r\n]*")
_SEPARATORS = re.compile(r"[ \t\r\n,:;]*")
_QUOTE_OR_ESCAPE = re.compile(r'\\.|["\n]', re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x1f]")
_NAMED = re.compile(r"\s*([^\s\[]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)


def json_at(text: str, start: int = 0) -> tuple[str, int]:
    """The JSON value that comes next, and where it ends. A raw newline in a string is escaped."""
    start = _skip(_SPACE, text, start)
    _, end = _CHECKER.raw_decode(text, start)
    return _STRING.sub(_without_controls, text[start:end]), end


def _without_controls(string: re.Match[str]) -> str:
    return _CONTROL.sub(lambda control: json.dumps(control[0])[1:-1], string[0])


def json_object(text: str) -> str:
    value, end = json_at(text)
    if not value.startswith("{") or text[end:].strip():
        raise ValueError("not one JSON object")
    return value


class InJsonString(NamedTuple):
    """Whether a call so far ends inside a string, where a closing marker would be only text.

    A string that has gone on past a line more likely lacks its quote, so there a marker counts.
    """

    in_string: bool = False
    past_a_line: bool = False

    @property
    def inside(self) -> bool:
        return self.in_string and not self.past_a_line

    def after(self, text: str) -> "InJsonString":
        in_string, past_a_line = self
        for found in _QUOTE_OR_ESCAPE.findall(text):
            if found == '"':
                in_string, past_a_line = not in_string, False
            elif found == "\n":
                past_a_line = True
        return InJsonString(in_string, past_a_line)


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


def short_id(text: str) -> str:
    """Mistral's templates refuse a call's id that is not nine letters or digits."""
    return base64.b32encode(hashlib.sha256(text.encode()).digest()).decode()[:9]
