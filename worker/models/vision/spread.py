"""One image's work on all of a CPU's cores, with the same bits on any number of them.

PyTorch cuts a matmul by how many threads it has, and the cuts move the last bits. Here they depend
on the sizes alone, and each part runs on one thread.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

ROWS = 512  # Of a matmul's part. With fewer, reading the weights again for each would show.


class Spread(TorchFunctionMode):
    def __init__(self, threads: Executor) -> None:
        super().__init__()
        self._threads = threads

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        def call(*own: Tensor) -> Any:
            with torch.inference_mode():
                return function(*own, *arguments[len(own) :], **options or {})

        if function is functional.linear and (x := arguments[0]).shape[:-1].numel() > ROWS:
            parts = self._threads.map(call, x.flatten(0, -2).split(ROWS))
            return torch.cat([*parts]).unflatten(0, x.shape[:-1])
        if function is functional.scaled_dot_product_attention and _can_part(arguments, options):
            heads = (each.split(1, dim=1) for each in arguments[:3])
            return torch.cat([*self._threads.map(call, *heads)], dim=1)
        return call()


def _can_part(arguments: Sequence[Any], options: dict[str, Any] | None) -> bool:
    """Whether attention is long enough to go head by head, and each has its own keys."""
    queries, keys, _, *rest = arguments
    mask = rest[0] if rest else (options or {}).get("attn_mask")
    one_mask = mask is None or mask.ndim < 3 or mask.shape[-3] == 1
    return (
        queries.ndim == 4
        and queries.shape[1] == keys.shape[1]
        and queries.shape[2] > ROWS
        and one_mask
    )
