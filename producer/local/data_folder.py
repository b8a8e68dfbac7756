"""The folder in which a private Redis keeps its data between one `serve` and the next."""

import fcntl
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenspool.schemas.errors import SetupError


@contextmanager
def data_folder(model: str, given: Path | None) -> Iterator[Path]:
    """Locked, since two servers would spoil each other's files."""
    for folder in [given.expanduser().absolute()] if given else _default_folders(model):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds prompts and answers.
            lock = (folder / "lock").open("a")
        except OSError as error:
            cause = f"cannot keep data in {folder}: {error.strerror}"
            raise SetupError(f"{cause}; name another folder with --data-dir") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield folder
            return
    raise SetupError(f"another gateway is using --data-dir {given}")


def _default_folders(model: str) -> Iterator[Path]:
    """The model's own, and then one for each further gateway that serves it at the same time."""
    home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    readable = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:64]
    digest = hashlib.sha256(os.fsencode(model)).hexdigest()[:8]
    return (home / "tokenspool" / f"{readable}-{digest}-{n}" for n in itertools.count(1))
