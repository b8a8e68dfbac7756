"""RESULTS: lines in the input's order, whatever the order in which rows finish."""

import itertools
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Protocol

from tokenspool.producer.run.journal import Journal
from tokenspool.producer.run.rows import Row, unpacked
from tokenspool.producer.run.writers.lines_file import LinesFile
from tokenspool.producer.run.writers.table_file import SUFFIXES, Layout, TableFile
from tokenspool.schemas.errors import SetupError


class Sink(Protocol):
    """Takes each row's result as a line of JSON, in order."""

    def write(self, line: bytes) -> None: ...

    def flush(self) -> None: ...

    def finish(self) -> None:
        """Every row has been written."""


class Stream:
    """Standard output, a pipe or a device."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, line: bytes) -> None:
        self._file.write(line)

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        pass


class Output:
    def __init__(self, sinks: list[Sink], journal: Journal, scratch: sqlite3.Connection) -> None:
        self.journal = journal
        self._sinks = sinks
        self._next = self._held = 0  # The next position to write, and the lines in `early`.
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
        for sink in self._sinks:
            sink.flush()

    def finish(self) -> None:
        for sink in self._sinks:
            sink.finish()
        if not self.journal.finished:
            self.journal.append(finished=True)

    def _write(self, line: bytes) -> None:
        self._next += 1
        for sink in self._sinks:
            sink.write(line if isinstance(sink, TableFile) else unpacked(line))


def is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in SUFFIXES and not _is_stream(path)


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextmanager
def open_output(path: Path | None, layout: Layout, others: Sequence[Sink]) -> Iterator[Output]:
    """A regular file gets a journal. Output to anything else cannot be resumed."""
    with ExitStack() as stack:
        # `tokenspool.run` hands the run to another thread, and takes it back when that has ended.
        scratch = stack.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
        scratch.execute("PRAGMA journal_mode = OFF")
        if path is None or _is_stream(path):
            streams = [Stream(stack.enter_context(path.open("wb")))] if path else []
            yield Output([*streams, *others], Journal(None, scratch), scratch)
            return
        if (suffix := path.suffix.lower()) in (".gz", ".xlsx"):
            raise SetupError(f"results cannot be {suffix}; name the file .jsonl, .parquet or .csv")
        target = path.resolve() if path.is_symlink() else path
        journal = Journal(target.with_name(f"{target.name}.journal"), scratch)
        stack.callback(journal.close)
        if journal.finished and not path.exists():
            journal.clear()  # Deleting a finished run's results is how people start over.
        sink: Sink
        if is_table(path):
            lines = stack.enter_context(tempfile.TemporaryFile(dir=target.parent))
            sink = TableFile(target, suffix, journal, layout, lines)
        else:
            if not path.exists():
                path.touch()
                stack.callback(lambda: None if journal.size else path.unlink())
            sink = LinesFile(path, stack.enter_context(path.open("r+b")), journal)
        yield Output([sink, *others], journal, scratch)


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
