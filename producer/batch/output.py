"""RESULTS: lines in the input's order, whatever the order in which rows finish."""

import itertools
import os
import sqlite3
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

from tokenspool.producer.batch.journal import Journal
from tokenspool.producer.batch.rows import Row
from tokenspool.schemas.errors import SetupError

_HEAD_BYTES = 4096


class Output:
    """A file that is there already is changed only from the first line that differs."""

    def __init__(self, file: IO[bytes], journal: Journal, scratch: sqlite3.Connection) -> None:
        self.journal = journal
        self.is_terminal = file.isatty()
        self._file = file
        self._comparing = journal.path is not None
        self._next = self._held = 0  # The next position to write, and the lines in `early`.
        self._checksum = 0  # Of the lines so far.
        self._early = scratch  # On disk, since a slow row can keep any number of them waiting.
        scratch.execute("CREATE TABLE early (position INTEGER PRIMARY KEY, line)")

    def begin(self, source: str) -> None:
        """The run's name must be on the disk before any job that bears it is in Redis."""
        self.journal.append(source=source)
        self.journal.sync()

    def put(self, position: int, line: bytes) -> None:
        if position != self._next:
            self._early.execute("INSERT INTO early VALUES (?, ?)", (position, line))
            self._held += 1
            return
        self._write(line)
        query = "SELECT line FROM early WHERE position = ?"
        while self._held and (found := self._early.execute(query, (self._next,)).fetchone()):
            self._held -= 1
            self._early.execute("DELETE FROM early WHERE position = ?", (self._next,))
            self._write(found[0])
        self._file.flush()

    def finish(self) -> None:
        if self._comparing:
            self._file.truncate()
        if self.journal.path and not self._is_whole(self.journal.path.with_suffix("")):
            raise SetupError(
                f"{self._file.name} was changed during the run; run it again to mend it"
            )
        if not self.journal.finished:
            self.journal.append(finished=True)

    def _is_whole(self, path: Path) -> bool:
        """An editor that saves the results puts a new file in their place, or cuts them short."""
        if not (path.exists() and os.path.samestat(path.stat(), os.fstat(self._file.fileno()))):
            return False
        self._file.seek(0)
        checksum = 0
        while block := self._file.read(2**20):
            checksum = zlib.crc32(block, checksum)
        return checksum == self._checksum

    def _write(self, line: bytes) -> None:
        self._next += 1
        self._checksum = zlib.crc32(line, self._checksum)
        if self._comparing:
            start = self._file.tell()
            if self._file.read(len(line)) == line:
                return
            self._comparing = False
            self._file.truncate(self._file.seek(start))
            if start == 0:
                self.journal.append(head=line[:_HEAD_BYTES].decode("latin-1"))
        self._file.write(line)


@contextmanager
def open_output(path: Path | None) -> Iterator[Output]:
    """A regular file gets a journal. Standard output, a pipe or a device cannot be resumed."""
    with ExitStack() as stack:
        scratch = stack.enter_context(closing(sqlite3.connect("")))
        scratch.execute("PRAGMA journal_mode = OFF")
        if path is None or (path.exists() and not path.is_file()):
            file = stack.enter_context(path.open("wb")) if path else sys.stdout.buffer
            yield Output(file, Journal(None, scratch), scratch)
            return
        if path.suffix in (".csv", ".tsv", ".parquet", ".gz", ".xlsx"):
            raise SetupError(f"results are JSON Lines, not {path.suffix}; name the file .jsonl")
        target = path.resolve() if path.is_symlink() else path
        journal = Journal(target.with_name(f"{target.name}.journal"), scratch)
        stack.callback(journal.close)
        if not path.exists():
            if journal.finished:
                journal.clear()  # Deleting a finished run's results is how people start over.
            path.touch()
            stack.callback(lambda: None if journal.size else path.unlink())
        file = stack.enter_context(path.open("r+b"))
        head = journal.notes.get("head", "").encode("latin-1")
        if not head.startswith(file.readline(_HEAD_BYTES)):
            raise SetupError(
                f"{path} exists and is not from this run; move it or choose another -o"
            )
        file.seek(0)
        yield Output(file, journal, scratch)


def check_resumable(journal: Journal, model: str | None, source: str, rows: Iterable[Row]) -> None:
    """Refuse to put another model's results, another file's or none in the place of these."""
    if model is not None and (others := journal.models.keys() - {model}):
        raise other_results(journal, f"of {min(others)!r}, not of {model!r}")
    if not (journal.had_answers or "head" in journal.notes):
        return
    # An export that failed leaves an empty file, a header alone, or a page of HTML.
    rows = iter(rows)
    if (first := next(rows, None)) is None:
        raise other_results(journal, f"from an earlier run, and {source} has no rows")
    valid = (row for row in itertools.chain([first], rows) if row.jobs)
    if (first_valid := next(valid, None)) is None:
        if not (journal.had_answers and first.refusal):
            return
        cause = f"{first.place}: {first.refusal['error']['message']}"
        raise other_results(
            journal, f"from an earlier run, and no row of {source} can run ({cause})"
        )
    earlier = journal.notes.get("source", source)
    # A file under a new name is the same work if any of its rows is known.
    known = (journal.knows(row.digest()) for row in itertools.chain([first_valid], valid))
    if earlier != source and journal.models and not any(known):
        raise other_results(journal, f"for {earlier}, and none for {source}")


def other_results(journal: Journal, whose: str) -> SetupError:
    if journal.path is None:
        return SetupError(f"the run began with results {whose}")
    results = journal.path.with_suffix("")
    return SetupError(
        f"{results} holds results {whose}; choose another -o, or delete it and {journal.path}"
    )
