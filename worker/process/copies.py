"""A worker's own folder, in which its engines keep copies of adapters. It outlives each of them."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.user_cache import cache_folder


@contextmanager
def folder_for_copies() -> Iterator[Path]:
    """A worker locks its folder, so those of killed workers can be told from the rest, and go."""
    parent = cache_folder() / "adapters"
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with _locked(parent):
                for other in parent.iterdir():
                    with suppress(OSError), _locked(other, fcntl.LOCK_NB):
                        shutil.rmtree(other)
                folder = Path(tempfile.mkdtemp(dir=parent))
                stack.enter_context(_locked(folder))
        except OSError as error:
            cause = f"cannot keep copies of adapters in {parent}: {error.strerror}"
            raise SetupError(f"{cause}; set XDG_CACHE_HOME") from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
