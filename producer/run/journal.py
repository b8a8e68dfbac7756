"""The journal beside RESULTS: every finished row's answer, in the order they finished.

It is JSON Lines. The first is `{"tokenspool_journal": 2, "run": ...}`, where the number is also the
format of the run's jobs (see formats.py). Each other line is one of:

    {"key", "answer", "jobs"}   a finished row, and the ids of its jobs
    {"model"}                   a model that has answered: its name, fingerprint and dtype
    {"adapter"}                 likewise an adapter: its model, name and fingerprint
    {"released"}                the jobs of the rows before this offset are gone from Redis
    {"source"}, {"head"}        the input's name, and a first line that was written to RESULTS
    {"tables"}                  the SHA-256 of each table that may stand at RESULTS
    {"limit"}                   a `max_tokens` that some row has run with
    {"finished"}                every row had an answer when this was the last line

A row's key is the digest of its jobs and how many rows before it had the same. So rows may be
added, moved and relabelled without running the others again, and equal rows stay separate samples.
"""

import fcntl
import json
import os
import sqlite3
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tokenspool.producer.run.rows import Answer
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.formats import FORMAT

_MAGIC = b'{"tokenspool_journal":'
_JSON = json.JSONEncoder(separators=(",", ":"))


def _open_private(path: str, flags: int) -> int:
    """It holds every answer, and whoever makes the results private may not think of it."""
    descriptor = os.open(path, flags, 0o600)
    if (results := Path(path).with_suffix("")).exists():
        with suppress(PermissionError):  # It is somebody else's, in a folder that we share.
            os.fchmod(descriptor, results.stat().st_mode & 0o666 | 0o600)
    return descriptor


class Journal:
    """With no path, nothing is kept. The index lives in `scratch`, so that memory stays flat."""

    def __init__(self, path: Path | None, scratch: sqlite3.Connection) -> None:
        self.path = path
        self._index = scratch
        scratch.execute("CREATE TABLE answers (key PRIMARY KEY, offset) WITHOUT ROWID")
        scratch.execute("CREATE TABLE seen (digest PRIMARY KEY, count) WITHOUT ROWID")
        self._forget()
        self._file = self._reader = None
        if path is None:
            return
        with ExitStack() as stack:
            self._file = stack.enter_context(open(path, "ab", 0, opener=_open_private))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another run is using {path}") from None
            self._reader = stack.enter_context(path.open("rb"))
            self._load()
            self._open_files = stack.pop_all()

    def _forget(self) -> None:
        self.run, self.format = os.urandom(8).hex(), FORMAT
        self.size = 0
        self.notes: dict[str, Any] = {}  # The latest "source", "head" and "tables".
        self.limits: set[int] = set()
        self.models: dict[str, dict[str, str]] = {}
        self.adapters: dict[tuple[str, str], str] = {}  # Fingerprints, by model and name.
        self.finished = False
        self.had_answers = False  # From earlier runs.
        self.unreleased: deque[tuple[int, list[str]]] = deque()  # Offsets, and job ids.
        self._index.execute("DELETE FROM answers")

    def _load(self) -> None:
        assert self._file
        assert self._reader
        if not _MAGIC.startswith(self._reader.read(len(_MAGIC))):
            raise SetupError(f"{self.path} is not a tokenspool journal; choose another -o")
        self._reader.seek(0)
        for line in self._reader:
            if not line.endswith(b"\n"):
                self._file.truncate(self.size)  # Half written, when the run was killed.
                break
            try:
                record = json.loads(line)
                self._apply(record)
                if "key" in record:  # A run meets each key once, so it indexes only earlier runs'.
                    answer, entry = record["answer"], (record["key"], self.size)
                    self._index.execute("REPLACE INTO answers VALUES (?, ?)", entry)
                    self.had_answers = True
                    # Earlier releases noted no limits, but a row that reached its own tells of it.
                    if answer.get("finish_reason") == "length":
                        self.limits.add(answer["completion_tokens"])
            except (ValueError, KeyError, TypeError):
                self.finished = False  # Damaged by a power cut. Its row runs again.
            self.size += len(line)

    def _apply(self, record: dict[str, Any]) -> None:
        self.finished = "finished" in record
        if "key" in record:
            self.unreleased.append((self.size, record["jobs"]))
        elif "limit" in record:
            self.limits.add(record["limit"])
        elif "released" in record:
            while self.unreleased and self.unreleased[0][0] < record["released"]:
                self.unreleased.popleft()
        elif "model" in record:
            self.models[record["model"]["name"]] = record["model"]
        elif adapter := record.get("adapter"):
            self.adapters[adapter["model"], adapter["name"]] = adapter["fingerprint"]
        elif "run" in record:
            if record["tokenspool_journal"] > FORMAT:
                raise SetupError(f"{self.path} is from a newer tokenspool; upgrade to resume it")
            self.run, self.format = record["run"], record["tokenspool_journal"]
        else:
            self.notes |= record

    def append(self, **record: Any) -> None:
        """When this returns the record survives a kill, and after `sync` a power cut."""
        if self.size == 0 and "run" not in record:
            self.append(tokenspool_journal=self.format, run=self.run)
        line = memoryview(_JSON.encode(record).encode() + b"\n")
        if self._file:
            written = 0
            try:
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError:
                self._file.truncate(self.size)  # So that a later record starts on its own line.
                raise
        self._apply(record)
        self.size += len(line)

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def clear(self) -> None:
        if self._file:
            self._file.truncate(0)
        self._forget()

    def close(self) -> None:
        if self.path:
            with self._open_files:
                if self.size == 0:
                    self.path.unlink()

    def note_limit(self, max_tokens: int | None) -> None:
        if max_tokens is not None and max_tokens not in self.limits:
            self.append(limit=max_tokens)

    def key(self, digest: bytes) -> str:
        """Call once for each row, in the file's order."""
        count, execute = 1, self._index.execute
        if not execute("INSERT OR IGNORE INTO seen VALUES (?, 1)", (digest,)).rowcount:
            count += execute("SELECT count FROM seen WHERE digest = ?", (digest,)).fetchone()[0]
            execute("REPLACE INTO seen VALUES (?, ?)", (digest, count))
        return f"{digest.hex()}.{count}"

    def find_twin(self, key: str, digest: bytes) -> int | None:
        """As `find`, had the jobs of the row with this key had that digest."""
        return self.find(f"{digest.hex()}.{key.partition('.')[2]}")

    def knows(self, digest: bytes) -> bool:
        return self.find(f"{digest.hex()}.1") is not None

    def find(self, key: str) -> int | None:
        """Where an earlier run put the answer for this key."""
        if not self.had_answers:
            return None
        query = "SELECT offset FROM answers WHERE key = ?"
        found = self._index.execute(query, (key,)).fetchone()
        return int(found[0]) if found else None

    def read(self, offset: int) -> Answer:
        assert self._reader
        self._reader.seek(offset)
        answer: Answer = json.loads(self._reader.readline())["answer"]
        return answer
