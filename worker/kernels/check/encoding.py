"""The checks of an encoder's own kernels."""

from itertools import accumulate

import torch
from torch import Tensor

from tokenspool.worker.kernels.check.comparison import Comparison
from tokenspool.worker.kernels.layers import Activation, Attention, LayerNorm, Reduction

LENGTHS = (70, 1, 64, 19)  # Past, far short of, and on the edge of a tile.


class EncodingCheck(Comparison):
    def attention(self, attention: Attention) -> None:
        qkv, results = self._random(sum(LENGTHS), attention.qkv_size), []
        for each, skipped in (self._kernels, 0), (self._reference, 0), (self._kernels, 3):
            starts = [0, *accumulate(LENGTHS[skipped:])]
            own = qkv[-starts[-1] :].to(each.activations, copy=True)
            results.append(self._blank(len(own), attention.qkv_size // 3, each.activations))
            each.attend_whole(own, attention, self._ints(starts), max(LENGTHS), results[-1])
        what = f"an encoder's attention with heads of size {attention.head_size}"
        self._close(what, *results[:2])
        self._same_bits(what, results[0][-LENGTHS[-1] :], results[2])

    def layer_norm(self, size: int) -> None:
        inputs, results = (self._random(3, size) + 1, self._random(3, size)), []
        norm = LayerNorm(1 + self._random(size, scale=0.2), self._random(size), 1e-5)
        for each in self._kernels, self._reference:
            x, delta = (own.to(each.activations, copy=True) for own in inputs)
            each.add_layer_norm(x, delta, norm)
            results.append(x)
        self._close(f"LayerNorm of size {size}", *results)

    def activation(self, activation: Activation, size: int, dtype: torch.dtype) -> None:
        inputs = self._random(3, size, scale=2)
        ours, theirs = inputs.to(dtype, copy=True), inputs.clone()
        self._kernels.activate(ours, activation)
        self._reference.activate(theirs, activation)
        self._close(f"{activation.name} of size {size}", ours, theirs)

    def pooling(self, reduction: Reduction, size: int) -> None:
        x, results = self._random(40, size), []
        spans = self._ints([(2, 35, 2), (37, 1, 0), (38, 2, 0)])
        for each in self._kernels, self._reference:
            results.append(self._blank(len(spans), size, torch.float32))
            each.pool(x.to(each.activations), spans, reduction, results[-1])
        self._close(f"pooling of size {size}", *results)

    def _ints(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)
