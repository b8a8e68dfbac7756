"""The cores and the memory that this process may use: the host's, or its container's if less."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path("/")


def usable_cores() -> int:
    """A quota is rounded down: threads that overran it would all be stopped for a while."""
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        words = _read(group, "cpu.max") or _read(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if words and words[0].isdigit():  # No quota is "max" in version 2, and -1 in version 1.
            limits.append(int(words[0]) // int(words[1]))
    return max(min(limits), 1)


def usable_memory() -> int:
    """In bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        words = _read(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def background_threads(count: int, name: str, niceness: int = 10) -> ThreadPoolExecutor:
    """For one job's own work. On a core that the kernels want too, each gets about a tenth, or with
    a `niceness` of 5 a quarter."""
    return ThreadPoolExecutor(count, name, _lower_priority, (niceness,))


def _lower_priority(niceness: int) -> None:
    if sys.platform == "linux":  # Elsewhere a thread has no priority apart from its process's.
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), min(os.nice(0) + niceness, 19))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folder of this process's cgroup and those above it, since each one's limits apply.

    A container may be told the host's path, and have only its own group, mounted as the top.
    """
    for line in _read(ROOT / "proc/self", "cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")  # Version 2 names no controllers.
        if not controllers or controller in controllers.split(","):
            top, own = ROOT / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            yield from (top / each for each in (own, *own.parents))


def _read(folder: Path, *names: str) -> list[str]:
    """The words in those of the files that exist."""
    files = [folder / name for name in names if os.access(folder / name, os.R_OK)]
    return [word for file in files for word in file.read_text().split()]
