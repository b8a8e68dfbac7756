"""This machine's limits for arithmetic and for memory reads, measured on all its cores."""

import ctypes
import mmap
import os
import platform
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tokenspool.worker.kernels.cpu import build

CORES = len(os.sched_getaffinity(0))


def describe():
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    flags = "amx_bf16", "avx512_bf16", "avx512f", "avx2"
    widest = next((flag for flag in flags if f" {flag}" in info), "portable")
    return f"{name[1] if name else platform.machine()}, {CORES} cores, {widest}"


def peer_dtype():
    """Without bf16 instructions, PyTorch's bf16 is far slower than its float32."""
    return "bfloat16" if "bf16" in describe() else "float32"


class Machine:
    def __init__(self, read_bytes):
        """`read_bytes` is the size of the weights, so that caches help as much as they do there."""
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), f"{folder}/machine.so"
            flags = [*build.FLAGS, *build.NATIVE, "-DBF16=1", f"-I{build.SOURCES}", "-shared"]
            subprocess.run(["cc", *flags, source, "-o", library], check=True)
            self._library = ctypes.CDLL(library)
        memory = mmap.mmap(-1, read_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        floats = np.frombuffer(memory, np.float32)
        floats[:] = np.random.default_rng(0).standard_normal(len(floats), np.float32)
        self._parts = np.array_split(floats, CORES)

    def flops(self, seconds=1.0):
        return self._rate(self._library.compute, 2_000_000, seconds)

    def bandwidth(self, seconds=1.0):
        return self._rate(self._library.stream, len(self._parts[-1]), seconds)

    def _rate(self, function, size, seconds):
        function.restype = ctypes.c_double
        function.argtypes = [ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]

        def on_one_core(part):
            out, done, start = np.zeros(16, np.float32), 0, time.perf_counter()
            while time.perf_counter() - start < seconds:
                done += function(size, part.ctypes.data, out.ctypes.data)
            return done / (time.perf_counter() - start)

        with ThreadPoolExecutor(CORES) as pool:
            return sum(pool.map(on_one_core, self._parts))
