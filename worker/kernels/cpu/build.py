"""Compile the C sources for this processor, once, and load them."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.user_cache import cache_folder

SOURCES = Path(__file__).parent
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-pthread"]


def _amx_permitted() -> bool:
    """Linux lets a process use AMX once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, TILEDATA)."""
    x86_linux = platform.system() == "Linux" and platform.machine() == "x86_64"
    return x86_linux and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0


NATIVE = ["-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]
NATIVE += ["-DAMX_PERMITTED=1"] if _amx_permitted() else []


def load_library(bf16: bool, target: Sequence[str] = NATIVE) -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *target, f"-DBF16={int(bf16)}"]
    # The predefined macros name the compiler's version and every instruction set that "native"
    # turned on. So a cache folder that moves to another machine never yields a build that crashes.
    key = hashlib.sha256(shlex.join(compiler).encode())
    key.update(_run([*compiler, "-dM", "-E", "-x", "c", os.devnull]).encode())
    for source in sorted(SOURCES.rglob("*.[ch]")):
        key.update(source.read_bytes())

    cache = cache_folder()
    library = cache / f"kernels-{key.hexdigest()[:24]}.so"
    try:
        if not library.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                built = Path(folder, library.name)
                units = sorted(map(str, SOURCES.rglob("*.c")))
                _run([*compiler, "-shared", *units, "-lm", "-o", str(built)])
                built.replace(library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise SetupError(f"cannot keep the C kernels in {cache}: {error}") from None


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        raise SetupError(f"no C compiler named {command[0]!r}; install gcc or set CC") from None
    if done.returncode:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr)
        raise SetupError(f"{command[0]} cannot compile the C kernels: {cause.strip()}")
    return done.stdout
