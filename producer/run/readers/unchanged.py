"""Reading a file as it was when the run began, or not at all.

A run reads its input several times, over hours. If the file were saved again meanwhile, it would
read the start of one version and the rest of another. So each block is checked against a checksum
that was taken at the start. Unlike a copy, that takes no disk, and unlike the time of the last
change, it lets a run go on after a save that changed nothing.
"""

import io
import os
import zlib
from array import array
from typing import IO, Any

from tokenspool.schemas.errors import SetupError

BLOCK = 2**16


class Checksums:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._name = name
        self._sums = array("I")
        self.size = 0
        # The last block is short or empty, so that it also shows whether the file has grown.
        while self.size == len(self._sums) * BLOCK:
            block = os.pread(file.fileno(), BLOCK, self.size)
            self._sums.append(zlib.crc32(block))
            self.size += len(block)

    def reader(self, file: IO[bytes]) -> IO[bytes]:
        """`file` from its start. Reading a part that has changed raises `SetupError`."""
        return io.BufferedReader(_Reader(file, self), BLOCK)

    def block(self, file: IO[bytes], index: int) -> bytes:
        block = os.pread(file.fileno(), BLOCK, index * BLOCK)
        if zlib.crc32(block) != self._sums[index]:
            raise SetupError(f"{self._name} changed during the run; run it again as it is now")
        return block


class _Reader(io.RawIOBase):
    def __init__(self, file: IO[bytes], checksums: Checksums) -> None:
        self._file = file
        self._checksums = checksums
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._checksums.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        index, start = divmod(min(self._position, self._checksums.size), BLOCK)
        data = self._checksums.block(self._file, index)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
