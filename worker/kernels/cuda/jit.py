"""How kernels are declared, so that none is compiled again while jobs wait."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from tokenspool.worker.kernels import slots
from tokenspool.worker.kernels.paging import PAGE_TOKENS

# The only globals that a kernel may read are constants of this type.
PAGE = tl.constexpr(PAGE_TOKENS)
INFINITY = tl.constexpr(float("inf"))
LAST_SAMPLED, SKIP = tl.constexpr(slots.LAST_SAMPLED), tl.constexpr(slots.SKIP)


def jit(*varying: str) -> Callable[[Callable[..., object]], Any]:
    """`varying` names the arguments whose value or alignment changes from step to step.

    Triton compiles a kernel anew when any other integer or address stops being a multiple of 16.
    """
    decorator: Callable[[Callable[..., object]], Any] = triton.jit(
        do_not_specialize=varying, do_not_specialize_on_alignment=varying
    )
    return decorator


# Triton's own versions of these two cost microseconds a call when they are called from Python.
def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest that holds `size`. Every side of a Triton tensor is one."""
    return 1 << (size - 1).bit_length()
