"""The adapters on the disk, and our own copy of each version that a job may still need.

Whoever owns an adapter's folder may overwrite it at any moment, as a training loop does. So an
adapter is copied before it is read, and its fingerprint is that of the copy. Every worker also
copies the adapters that were written last, whether or not it has a job for them: those are the ones
that will be overwritten next, and it may then have to take over a job that began on them.
"""

import hashlib
import os
import shutil
import tempfile
import threading
import time
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tokenspool.schemas.errors import InvalidJob
from tokenspool.worker.engine.interface import Adapter, NoSuchAdapter
from tokenspool.worker.models.files.hub import ADAPTER_FILES

NEWEST_COPIED, MOST_COPIES = 8, 64
SCAN_SECONDS = 0.5
# A file that changed this recently may still be being written, or change again within one tick of
# the file system's clock. We wait for it to settle, but not for long.
SETTLING_SECONDS, PATIENCE_SECONDS = 0.1, 2

Stamp = tuple[tuple[int, int, int], ...]  # For each file: when it changed, its inode and its size.


class Copy:
    """Its folder is deleted once nothing refers to it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.size = folder, sum(each.stat().st_size for each in folder.iterdir())
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)


class Shelf:
    """Safe to call from any thread."""

    def __init__(
        self, named: Mapping[str, Path], folder: Path | None, copies: Path, room: int
    ) -> None:
        """Each folder in `folder` is an adapter too. Copies that no job uses take up to `room`."""
        self._named, self._folder, self._copies, self._room = named, folder, copies, room
        self._lock, self._copying = (
            threading.Lock(),
            defaultdict[str, threading.Lock](threading.Lock),
        )
        self._kept = OrderedDict[str, Copy]()  # By fingerprint, the longest unused first.
        self._alive = weakref.WeakValueDictionary[str, Copy]()  # Also those that only jobs hold.
        self._latest: dict[str, tuple[Stamp, str]] = {}  # By name, with the fingerprint.
        for left in sorted(copies.iterdir(), key=os.path.getmtime):  # By an engine that has died.
            if fingerprint := left.suffix[1:]:
                self._keep(fingerprint, Copy(left))
            else:
                shutil.rmtree(left)
        self.names = sorted(self._stamps())

    def watch(self) -> None:
        threading.Thread(target=self._watch, name="adapters", daemon=True).start()

    def find(self, name: str, fingerprint: str | None = None) -> Adapter:
        """Raises InvalidJob."""
        if not (fingerprint and (copy := self._alive.get(fingerprint))):
            try:
                found, copy = self._copy_of_latest(name)
            except InvalidJob:
                if fingerprint is None:
                    raise
                found = ""
            if fingerprint not in (None, found):
                raise NoSuchAdapter(name, fingerprint)
            fingerprint = found
        assert copy
        self._keep(fingerprint, copy)
        return Adapter(name, fingerprint, copy)

    def _source_of(self, name: str) -> Path | None:
        if name in self._named or self._folder is None:
            return self._named.get(name)
        # A job chooses the name, and must not be able to reach any other folder with it.
        is_plain = Path(name).name == name and not name.startswith(".")
        return self._folder / name if is_plain and os.path.isdir(self._folder / name) else None

    def _copy_of_latest(self, name: str) -> tuple[str, Copy]:
        if (source := self._source_of(name)) is None:
            raise NoSuchAdapter(name, None)
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self._copying[name]:
            while True:
                try:
                    if found := self._copy_if_settled(name, source):
                        return found
                    cause = "its files keep changing"
                except OSError as error:
                    cause = f"{Path(error.filename or 'a file').name}: {error.strerror}"
                    if not _is_recent(source, PATIENCE_SECONDS):
                        break
                if time.monotonic() > deadline:
                    break
                time.sleep(SETTLING_SECONDS / 2)
        raise NoSuchAdapter(name, None, cause)

    def _copy_if_settled(self, name: str, source: Path) -> tuple[str, Copy] | None:
        stamp = _stamp(source)
        known_stamp, fingerprint = self._latest.get(name, ((), ""))
        if stamp == known_stamp and (copy := self._alive.get(fingerprint)):
            return fingerprint, copy
        if any(_is_recent(source / each, SETTLING_SECONDS) for each in ADAPTER_FILES):
            return None
        with tempfile.TemporaryDirectory(dir=self._copies, ignore_cleanup_errors=True) as own:
            digests = [_copied(source / each, Path(own, each)) for each in ADAPTER_FILES]
            if _stamp(source) != stamp:
                return None
            fingerprint = hashlib.sha256(b"".join(digests)).hexdigest()[:32]
            with self._lock:
                if not (copy := self._alive.get(fingerprint)):
                    copy = Copy(Path(own).rename(f"{own}.{fingerprint}"))
                    self._alive[fingerprint] = copy
        self._latest[name] = stamp, fingerprint
        return fingerprint, copy

    def _keep(self, fingerprint: str, copy: Copy) -> None:
        with self._lock:
            kept = self._kept
            kept[fingerprint] = self._alive[fingerprint] = copy
            kept.move_to_end(fingerprint)
            while len(kept) > MOST_COPIES or sum(each.size for each in kept.values()) > self._room:
                kept.popitem(last=False)

    def _stamps(self) -> dict[str, Stamp]:
        """Of the adapters that have both their files."""
        names, stamps = [*self._named], {}
        with suppress(OSError):
            names += os.listdir(self._folder) if self._folder else []
        for name in filter(str.isprintable, names):
            with suppress(OSError):
                if source := self._source_of(name):
                    stamps[name] = _stamp(source)
        return stamps

    def _watch(self) -> None:
        tried: dict[str, Stamp] = {}
        while True:
            began, stamps = time.thread_time(), self._stamps()
            pause = max(SCAN_SECONDS, 50 * (time.thread_time() - began))  # For a huge folder.
            if (names := sorted(stamps)) != self.names:
                self.names = names
            for name in sorted(stamps, key=lambda each: max(stamps[each]))[-NEWEST_COPIED:]:
                if tried.get(name) != stamps[name]:
                    with suppress(InvalidJob):  # Its jobs will be told.
                        self.find(name)
            tried = stamps
            time.sleep(pause)


def _stamp(folder: Path) -> Stamp:
    facts = ((folder / each).stat() for each in ADAPTER_FILES)
    return tuple((each.st_ctime_ns, each.st_ino, each.st_size) for each in facts)


def _is_recent(path: Path, seconds: float) -> bool:
    """Not if a file server's clock is ahead of ours, since then it would seem so for ever."""
    with suppress(OSError):
        return abs(time.time() - path.stat().st_ctime) < seconds
    return False


def _copied(source: Path, target: Path) -> bytes:
    """Returns the digest of the copy."""
    with open(shutil.copyfile(source, target), "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
