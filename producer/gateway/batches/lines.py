"""Reading a batch's input: its lines, what is wrong with each, and the answer to each."""

import io
import json
import sqlite3
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import IO, Any, NamedTuple, TextIO

from tokenspool.producer.gateway.batches.store import LineAnswer
from tokenspool.producer.gateway.transport import MAX_BODY_BYTES, strict_json
from tokenspool.producer.openai.batch_lines import answer_line, error_line
from tokenspool.producer.openai.request import Translation
from tokenspool.producer.openai.scheduling import ModelBody
from tokenspool.producer.openai.targets import Target
from tokenspool.producer.run.readers.json_records import PADDING, parse_line
from tokenspool.producer.run.readers.record import bounded_lines, encoding_fault
from tokenspool.schemas.chunk import Result
from tokenspool.schemas.errors import ApiError, InvalidJob

_SHAPE = 'each line must be one JSON object with "custom_id", "method", "url" and "body"'

FindTarget = Callable[[str], Target | None]  # For a line's `model`, if the batch may use that.


class Line(NamedTuple):
    position: int  # Among the lines that are not blank, from 0.
    number: int  # As an editor counts.
    row: dict[str, Any]
    target: Target | None
    fault: InvalidJob | None  # Why it cannot run.

    def answer(self, request: Translation[Any], results: Sequence[Result]) -> LineAnswer:
        line = answer_line(self.row, request, results)
        if error := line["error"]:
            return self.failure(ApiError(error["message"], error["code"]))
        usage = line["response"]["body"]["usage"]
        asked, made = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
        counts = {
            "completed": 1,
            "input_tokens": usage[f"{asked}_tokens"],
            "output_tokens": usage.get(f"{made}_tokens", 0),
            "cached_tokens": _detail(usage, f"{asked}_tokens_details", "cached_tokens"),
            "reasoning_tokens": _detail(usage, f"{made}_tokens_details", "reasoning_tokens"),
        }
        return LineAnswer(self.position, "output", strict_json(line) + b"\n", counts)

    def failure(self, error: InvalidJob) -> LineAnswer:
        placed = InvalidJob(f"line {self.number}: {error}", error.code, error.field)
        line = error_line(self.row, placed)
        return LineAnswer(self.position, "error", strict_json(line) + b"\n", {"failed": 1})


def _detail(usage: dict[str, Any], group: str, name: str) -> int:
    return int((usage.get(group) or {}).get(name) or 0)


def read_lines(file: IO[bytes], endpoint: str, find: FindTarget) -> Generator[Line]:
    """From the start of the file. The lines and their faults are the same at every reading."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    try:
        with closing(_CustomIds()) as custom_ids:
            for position, (number, line) in enumerate(_filled_lines(text)):
                row: dict[str, Any] = {}
                try:
                    row = _row(line, encoding)
                    custom_ids.add(row["custom_id"], number)
                    target, fault = _target(row, endpoint, find), None
                except InvalidJob as error:
                    target, fault = None, error
                yield Line(position, number, row, target, fault)
    finally:
        text.detach()  # Or it would close the file.


def _filled_lines(text: TextIO) -> Iterator[tuple[int, str | None]]:
    for number, line in enumerate(bounded_lines(text, MAX_BODY_BYTES), 1):
        if line is None or (line := line.strip(PADDING)):
            yield number, line


def _row(line: str | None, encoding: str) -> dict[str, Any]:
    if line is None:
        raise ApiError(f"it is over the limit of {MAX_BODY_BYTES:,} characters", "body_too_large")
    if encoding_fault(line, encoding):
        raise ApiError(f"it is not valid {encoding}; save the file as UTF-8", "invalid_json_line")
    _, row, fault = parse_line("", line, encoding)
    if not isinstance(row, dict):
        raise ApiError(f"{fault or 'not an object'}; {_SHAPE}", "invalid_json_line")
    if type(row.get("custom_id")) not in (str, int):
        raise ApiError(f'"custom_id" is missing or not a string; {_SHAPE}', field="custom_id")
    return row


def _target(row: dict[str, Any], endpoint: str, find: FindTarget) -> Target:
    if (url := row.get("url")) not in (endpoint, endpoint.removeprefix("/v1")):
        message = f'"url" must be the batch\'s endpoint, {endpoint}, got {url!r:.60}'
        raise ApiError(message, field="url")
    model = ModelBody.read(row.get("body")).model
    if not (target := find(model)):
        raise ApiError(f'no worker serves the "model" {model!r:.200}', "model_not_found", "model")
    return target


class _CustomIds:
    """Those seen so far. They are kept in a temporary file, so memory does not grow with them."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("PRAGMA cache_size = -256")  # KiB.
        self._database.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, line INT) WITHOUT ROWID")

    def add(self, custom_id: str | int, number: int) -> None:
        id = json.dumps(custom_id)
        try:
            self._database.execute("INSERT INTO seen VALUES (?, ?)", (id, number))
        except sqlite3.IntegrityError:
            [(first,)] = self._database.execute("SELECT line FROM seen WHERE id = ?", (id,))
            message = f'line {first} has the same "custom_id", and only that line is run'
            raise ApiError(message, "duplicate_custom_id", "custom_id") from None

    def close(self) -> None:
        self._database.close()
