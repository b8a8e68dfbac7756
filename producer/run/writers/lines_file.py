"""RESULTS as JSON Lines, which grow as the rows finish."""

import os
import zlib
from pathlib import Path
from typing import IO

from tokenspool.producer.run.journal import Journal
from tokenspool.schemas.errors import SetupError

_HEAD_BYTES = 4096


class LinesFile:
    """A file that is there already is changed only from the first line that differs."""

    def __init__(self, path: Path, file: IO[bytes], journal: Journal) -> None:
        head = journal.notes.get("head", "").encode("latin-1")
        if not head.startswith(file.readline(_HEAD_BYTES)):
            raise not_ours(path)
        file.seek(0)
        self._path, self._file, self._journal = path, file, journal
        self._comparing = True
        self._checksum = 0  # Of the lines so far.

    def write(self, line: bytes) -> None:
        self._checksum = zlib.crc32(line, self._checksum)
        if self._comparing:
            start = self._file.tell()
            if self._file.read(len(line)) == line:
                return
            self._comparing = False
            self._file.truncate(self._file.seek(start))
            if start == 0:
                self._journal.append(head=line[:_HEAD_BYTES].decode("latin-1"))
                self._journal.sync()  # Or after a power cut the file might not be known as ours.
        self._file.write(line)

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        if self._comparing:
            self._file.truncate()
        if not self._is_whole():
            raise SetupError(f"{self._path} was changed during the run; run it again to mend it")

    def _is_whole(self) -> bool:
        """An editor that saves the results puts a new file in their place, or cuts them short."""
        ours = os.fstat(self._file.fileno())
        if not (self._path.exists() and os.path.samestat(self._path.stat(), ours)):
            return False
        self._file.seek(0)
        checksum = 0
        while block := self._file.read(2**18):
            checksum = zlib.crc32(block, checksum)
        return checksum == self._checksum


def not_ours(path: Path) -> SetupError:
    return SetupError(f"{path} exists and is not from this run; move it or choose another -o")
