"""How kernels are declared, so that none is compiled again while jobs wait."""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl

from tokenspool.worker.kernels import slots
from tokenspool.worker.kernels.interface import KernelError
from tokenspool.worker.kernels.paging import PAGE_TOKENS

# The only globals that a kernel may read are constants of this type.
PAGE = tl.constexpr(PAGE_TOKENS)
INFINITY = tl.constexpr(float("inf"))
LAST_SAMPLED, SKIP = tl.constexpr(slots.LAST_SAMPLED), tl.constexpr(slots.SKIP)


def jit(*varying: str) -> Callable[[Callable[..., object]], Any]:
    """`varying` names the arguments whose value or alignment changes from step to step.

    Triton compiles a kernel anew when any other integer or address stops being a multiple of 16.
    """

    def declare(function: Callable[..., object]) -> Any:
        kernel = triton.jit(
            function, do_not_specialize=varying, do_not_specialize_on_alignment=varying
        )
        kernel.run = partial(_launch, function.__name__, kernel.run)
        return kernel

    return declare


def _launch(name: str, run: Callable[..., object], *arguments: object, **options: object) -> object:
    try:
        return run(*arguments, **options)
    except Exception as error:  # The compiler, its assembler and the driver each have their own.
        raise KernelError(f"the kernel {name} cannot run: {_root_cause(error)}") from error


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each call inside a kernel, and starts each with an excerpt."""
    while error.__cause__:
        error = error.__cause__
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])


@jit()
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask` for a scalar and a tensor, which Triton 3.9's interpreter gets wrong."""
    return (condition & mask) != 0


# Triton's own versions of these two cost microseconds a call when they are called from Python.
def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest that holds `size`. Every side of a Triton tensor is one."""
    return 1 << (size - 1).bit_length()
