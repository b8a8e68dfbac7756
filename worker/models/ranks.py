"""Tensor parallelism: one process's share of a model, and how the shares come together.

Only a matmul's outputs are ever split: heads, columns or the vocabulary. Each rank computes its
own from all the inputs, and then all ranks gather them. No sum is split, so any number of ranks
gives the same bits.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.layers import Weight

T = TypeVar("T")

# Newer versions of torch have renamed it, and warn at the old name.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


@dataclass(frozen=True, slots=True)
class Ranks:
    size: int = 1
    index: int = 0
    group: Any = None  # Of `torch.distributed`; None for all of its processes.

    def heads(self, count: int, copied: bool = False) -> slice:
        """Which of `count` heads this rank has. If `copied`, several ranks may have the same."""
        if count % self.size and not (copied and self.size % count == 0):
            what = f"{count} KV heads" if copied else f"{count} heads"
            raise SetupError(f"--tensor-parallel {self.size} does not divide the model's {what}")
        first = self.index * count // self.size
        return slice(first, first + max(count // self.size, 1))

    def outputs(self, count: int, halves: int = 1) -> Tensor:
        """Which of `count` outputs this rank has, in each of `halves`. The last may be repeated."""
        each = -(-count // self.size)
        own = (self.index * each + torch.arange(each)).clamp(max=count - 1)
        return torch.cat([own + half * count for half in range(halves)])

    def gather(self, own: Tensor, buffer: Tensor, out: Tensor) -> None:
        """Put all ranks' columns side by side. `buffer` has room for them one below the other."""
        _all_gather(buffer, own, self.group)
        side_by_side = buffer.unflatten(0, (self.size, -1)).transpose(0, 1).flatten(1)
        out.copy_(side_by_side[:, : out.shape[1]])

    def own_rows(self, tokens: Tensor, embedding: Weight, out: Tensor) -> None:
        """Each token's row in this rank's share of the vocabulary, or any row if it has none."""
        torch.remainder(tokens, embedding.outputs, out=out)

    def gather_rows(self, tokens: Tensor, embedding: Weight, embedded: Tensor) -> None:
        """Take each token's embedding from the rank that has it. Adding zeros rounds nothing."""
        embedded.masked_fill_((tokens // embedding.outputs != self.index)[:, None], 0)
        distributed.all_reduce(embedded, group=self.group)

    def check_collectives(self, device: torch.device, dtype: torch.dtype) -> None:
        """Raises RuntimeError unless both kinds deliver. Some hosts garble copies between GPUs."""
        rows = 1024  # Enough for the paths that large messages take.
        every = (torch.arange(rows * self.size * 64, device=device) % 251).view(rows, -1).to(dtype)
        own, gathered = every.chunk(self.size, 1)[self.index], torch.zeros_like(every)
        self.gather(own.contiguous(), every.new_zeros(rows * self.size, 64), gathered)
        summed = torch.zeros_like(every)
        summed.chunk(self.size, 1)[self.index].copy_(own)
        distributed.all_reduce(summed, group=self.group)
        if not all(self.of_all(gathered.equal(every) and summed.equal(every))):
            raise RuntimeError("what they send each other arrives changed")

    def of_all(self, own: T) -> list[T]:
        every = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(every, own, self.group)
        return every


ALONE = Ranks()
