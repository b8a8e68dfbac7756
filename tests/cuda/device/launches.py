"""Seeing, breaking and recording Triton's launches."""

import hashlib
from functools import cache
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, KernelInterface, create_function_from_signature


class Chooses(NamedTuple):
    """Stands for a tuner, and times nothing."""

    among: object

    def choose(self, key, options, result, launch):
        return self.among(options)


class Launch(NamedTuple):
    kernel: object
    grid: tuple
    arguments: tuple
    options: dict

    @property
    def name(self):
        return self.kernel.fn.__name__

    @property
    def binary(self):
        """What Triton tells compiled kernels apart by: types, alignments, constants and options."""
        _, specialisation, options = _binder(self.kernel)(*self.arguments, **self.options)
        return self.name, str(specialisation), str(options)

    def run(self):
        """The interpreter is slow, and these tests repeat most launches. So results are kept."""
        tensors = [each for each in self.arguments if isinstance(each, torch.Tensor)]
        if tensors[0].is_cuda:
            return self._run()
        memory = [
            each.new_empty(0, dtype=torch.uint8).set_(each.untyped_storage()) for each in tensors
        ]
        layout = [
            (each.dtype, each.storage_offset()) if isinstance(each, torch.Tensor) else each
            for each in self.arguments
        ]
        key = hashlib.sha256(repr([self.name, self.grid, layout]).encode())
        for each in memory:
            key.update(each.numpy())
        if key.digest() not in _RESULTS:
            self._run()
            _RESULTS[key.digest()] = [each.clone() for each in memory]
        for each, kept in zip(memory, _RESULTS[key.digest()], strict=True):
            each.copy_(kept)
        return None

    def _run(self):
        self.kernel.run(*self.arguments, grid=self.grid, warmup=False, **self.options)


_RESULTS = {}


@cache
def _binder(kernel):
    if triton.knobs.runtime.interpret:
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)


class Launches:
    """Each launch goes to `handle`, which a test may replace."""

    def __init__(self, monkeypatch):
        self.handle = Launch.run

        def launcher(kernel, grid):
            return lambda *given, **options: self.handle(Launch(kernel, grid, given, options))

        monkeypatch.setattr(KernelInterface, "__getitem__", launcher)

    def binaries_of(self, action, run=True):
        binaries = set()
        self.handle = lambda launch: binaries.add(launch.binary) or (run and launch.run())
        action()
        self.handle = Launch.run
        return binaries

    def drop(self, which):
        """From now on, such launches write nothing."""
        self.handle = lambda launch: which(launch) or launch.run()
