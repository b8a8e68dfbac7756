"""RESULTS as a table. It is written once every row has an answer, and appears whole or not at all.

Only then are its columns known. Meanwhile the journal holds the answers, so a run resumes from it.
"""

import base64
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tokenspool.producer.run.journal import Journal
from tokenspool.producer.run.readers.record import ColumnCheck, Input
from tokenspool.producer.run.readers.source import need_pyarrow
from tokenspool.producer.run.rows import Row
from tokenspool.producer.run.writers.columns import result_shapes
from tokenspool.producer.run.writers.csv_table import write_csv
from tokenspool.producer.run.writers.lines_file import not_ours
from tokenspool.producer.run.writers.shapes import Shape, merge, shape_of_schema
from tokenspool.schemas.json_schema import Schema

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (".parquet", *_DELIMITERS)


@dataclass(slots=True)
class Layout:
    """What a table is made of, besides the answers."""

    source: Input
    check: ColumnCheck
    prefix: str
    sampled: bool
    prompting: dict[str, str | None]  # The template and the system message, for Parquet's metadata.
    kind: str = "generate"
    parsed: Shape = None

    def expect(self, schema: Schema) -> None:
        self.parsed = merge(self.parsed, shape_of_schema(schema))

    def expecting(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows, with each one's schema noted as it comes."""
        last = None
        for row in rows:
            schema = getattr(row.jobs[0], "json_schema", None) if row.jobs else None
            if schema is not None and schema != last:
                self.expect(last := schema)
            yield row


class TableFile:
    def __init__(
        self, path: Path, suffix: str, journal: Journal, layout: Layout, lines: IO[bytes]
    ) -> None:
        """`lines` is a temporary file, in which the results wait, each on a line."""
        self._path, self._journal, self._layout, self._lines = path, journal, layout, lines
        self._delimiter = _DELIMITERS.get(suffix)
        self._own_digest()
        if self._delimiter is None:
            need_pyarrow(str(path))
            from tokenspool.producer.run.writers.parquet_table import check_storable

            check_storable(layout.source)

    def write(self, line: bytes) -> None:
        self._lines.write(line.replace(b"\n", b"\t") + b"\n")  # JSON has no bare tab.

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        # Readers of a folder skip a name that starts with a dot. The journal's lock covers it.
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            with partial.open("wb") as file:
                if self._path.exists():
                    shutil.copymode(self._path, partial)
                self._write_table(file)
                file.flush()
                os.fsync(file.fileno())
            # A kill may come on either side of the rename, so both tables are this run's.
            self._journal.append(tables=[self._own_digest(), _digest(partial)])
            self._journal.sync()
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        # A finished journal without its table would mean "start over", after a power cut too.
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _write_table(self, file: IO[bytes]) -> None:
        layout = self._layout
        shapes = result_shapes(self._results(), layout.parsed, layout.sampled, layout.kind)
        table = layout.source, layout.check, self._results(), shapes, layout.prefix
        if self._delimiter:
            write_csv(file, *table, self._delimiter)
        else:
            from tokenspool.producer.run.writers.parquet_table import write_parquet

            write_parquet(file, *table, self._provenance())

    def _provenance(self) -> dict[str, str]:
        """How the results were made. Where rows name several models, each has a line."""
        models = [model for _, model in sorted(self._journal.models.items())]
        facts = self._layout.prompting | {
            key: "\n".join(model[field] for model in models)
            for key, field in {
                "model": "name",
                "fingerprint": "fingerprint",
                "dtype": "dtype",
            }.items()
        }
        if adapters := sorted(self._journal.adapters.items()):
            facts["adapters"] = "\n".join(f"{name} {own}" for (_, name), own in adapters)
        return {key: value for key, value in facts.items() if value}

    def _results(self) -> Iterator[dict[str, Any]]:
        """An embedding is its bytes."""
        self._lines.seek(0)
        for line in self._lines:
            text, _, vector = line.rstrip(b"\n").partition(b"\t")
            yield json.loads(text) | ({"embedding": base64.b64decode(vector)} if vector else {})

    def _own_digest(self) -> str | None:
        """Of the table that is there already. Any file that this run did not write is refused."""
        if not (self._path.exists() and self._path.stat().st_size):
            return None
        if (digest := _digest(self._path)) not in self._journal.notes.get("tables", ()):
            raise not_ours(self._path)
        return digest


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
