"""From an encoder's hidden states to one vector for each text: pooling, and any dense layers."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tokenspool.worker.kernels.check.encoding import EncodingCheck
from tokenspool.worker.kernels.check.trials import Trial
from tokenspool.worker.kernels.layers import Activation, Matmul, Reduction, Weight
from tokenspool.worker.models.pooling.interface import Encoder, Work
from tokenspool.worker.models.trials import Kinds, of_matmuls
from tokenspool.worker.tokens import Text

# By sentence-transformers' names. The two that take one token are the mean of that one.
_REDUCTIONS = {
    **dict.fromkeys(("mean", "cls", "lasttoken"), Reduction.MEAN),
    "max": Reduction.MAX,
    "mean_sqrt_len_tokens": Reduction.SUM_OVER_ROOT,
    "weightedmean": Reduction.MEAN_BY_POSITION,
}


class Dense(NamedTuple):
    inputs: int
    weight: Weight
    activation: Activation | None


class Embedder:
    """A reranker is one too, whose vector is its score."""

    def __init__(self, encoder: Encoder, modes: Sequence[str], dense: Sequence[Dense]) -> None:
        self.encoder, self.kernels, self._modes, self._dense = (
            encoder,
            encoder.kernels,
            modes,
            dense,
        )
        self._takes_one_token = [*modes] in (["cls"], ["lasttoken"])
        self.size = dense[-1].weight.outputs if dense else encoder.hidden * len(modes)

    def run(self, texts: Sequence[Text]) -> Work:
        """Gives float32 [texts, size], before any normalisation."""
        starts = [*accumulate((len(text.ids) for text in texts), initial=0)]
        spans = [[*map(partial(_span, mode), texts, starts)] for mode in self._modes]
        if self._takes_one_token:
            states = yield from self.encoder.run(texts, [first for first, *_ in spans[0]])
            x = states.float()
        else:
            states = yield from self.encoder.run(texts, None)
            x = torch.cat([*map(partial(self._pool, states), self._modes, spans)], 1)
        for _, weight, activation in self._dense:
            inputs, x = x.to(self.kernels.activations), x.new_empty(len(x), weight.outputs)
            self.kernels.linear(inputs, weight, x)
            if activation is not None:
                self.kernels.activate(x, activation)
        return x

    def trials(self, exact: bool) -> Kinds:
        check = EncodingCheck(self.kernels, exact)
        yield from self.encoder.trials(exact)
        for mode in () if self._takes_one_token else self._modes:
            yield (
                mode,
                Trial(("norm",), partial(check.pooling, _REDUCTIONS[mode], self.encoder.hidden)),
            )
        for inputs, weight, activation in self._dense:
            yield from of_matmuls(self.kernels, [Matmul(inputs, weight, logits=True)], exact)
            if activation is not None:
                kind = activation, weight.outputs, torch.float32
                yield kind, Trial(("gate",), partial(check.activation, *kind))

    def _pool(self, states: Tensor, mode: str, spans: list[tuple[int, int, int]]) -> Tensor:
        out = states.new_empty(len(spans), states.shape[1], dtype=torch.float32)
        self.kernels.pool(
            states, states.new_tensor(spans, dtype=torch.int32), _REDUCTIONS[mode], out
        )
        return out


def _span(mode: str, text: Text, start: int) -> tuple[int, int, int]:
    """As `Kernels.pool` takes it."""
    skipped = len(text.ids) - 1 if mode == "lasttoken" else min(text.unpooled, len(text.ids) - 1)
    return start + skipped, 1 if mode == "cls" else len(text.ids) - skipped, skipped
