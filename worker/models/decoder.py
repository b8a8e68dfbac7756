"""The native decoder, which every family fills with its own layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Cache, Matmul, States, Weight
from tokenspool.worker.models.blocks import DeltaNet, FeedForward, Mixer, SelfAttention
from tokenspool.worker.models.cache_layout import cache_layout
from tokenspool.worker.models.ranks import Ranks
from tokenspool.worker.models.workspace import Workspace


@dataclass(frozen=True, slots=True)
class Layer:
    """Each block reads an RMSNorm of the residual stream, and adds its output to that stream."""

    mixer_norm: Tensor
    mixer: Mixer
    feed_forward_norm: Tensor
    feed_forward: FeedForward
    # With these, each block's output goes through an RMSNorm too.
    mixer_output_norm: Tensor | None = None
    feed_forward_output_norm: Tensor | None = None


@dataclass
class Decoder:
    kernels: Kernels
    embedding: Weight
    layers: list[Layer]
    final_norm: Tensor
    head: Weight
    eps: float
    context: int
    ranks: Ranks

    def __post_init__(self) -> None:
        mixers = [layer.mixer for layer in self.layers]
        self._attending = [each for each in mixers if isinstance(each, SelfAttention)]
        self._recurrent = [each for each in mixers if isinstance(each, DeltaNet)]
        self.attentions = [each.attention for each in self._attending]
        self.recurrences = [each.recurrence for each in self._recurrent]
        self.layout = cache_layout(self.attentions, self.context)
        self.vocabulary, self.hidden = self.head.all_outputs, len(self.final_norm)
        self.capturable = True

    @property
    def matmuls(self) -> list[Matmul]:
        """Every matmul but the experts', for the kernels to tune and check."""
        blocks = [block for layer in self.layers for block in (layer.mixer, layer.feed_forward)]
        every = [matmul for block in blocks for matmul in block.matmuls(self.hidden)]
        mixers = [layer.mixer for layer in self.layers]
        every += [Matmul(each.width * self.ranks.size, each.output) for each in mixers]
        every.append(Matmul(self.hidden, self.head, logits=True))
        return every

    def reserve(self, pages: int, tokens: int, logit_rows: int, states: int = 1) -> None:
        kernels, layout = self.kernels, self.layout
        self.caches: list[Cache] = [kernels.new_cache(each, pages) for each in layout.caches]
        for attending, (table, cache) in zip(self._attending, layout.places, strict=True):
            attending.table, attending.cache = table, self.caches[cache]
        for recurrent in self._recurrent:
            recurrent.states = States.empty(states, recurrent.recurrence, kernels.device)
        self._space, self._wanted = (
            Workspace(kernels, self.ranks, rows) for rows in (tokens, logit_rows)
        )

    def forward(self, batches: Sequence[Batch], logit_rows: Tensor) -> None:
        """Stops inside the last layer's mixer: the rest is only for rows that need logits."""
        kernels, space, tokens = self.kernels, self._space, batches[0].tokens
        residual = space.matrix("residual", len(tokens), self.hidden)
        normed, delta = space.matrix("normed", len(tokens), self.hidden), None

        space.embed(tokens, self.embedding, residual)
        for layer in self.layers:
            mixed = space.matrix("mixed", len(tokens), layer.mixer.width)
            kernels.add_rms_norm(residual, delta, layer.mixer_norm, self.eps, normed)
            layer.mixer.mix(space, normed, batches[layer.mixer.table], mixed)
            if layer is not self.layers[-1]:
                delta = self._finish_layer(layer, residual, mixed)

    def logits(self, logit_rows: Tensor) -> Tensor:
        normed = self.hidden_states(logit_rows)
        logits = self._wanted.matrix("logits", len(normed), self.vocabulary, dtype=torch.float32)
        with self._wanted.own_columns("logits", self.head, logits) as own:
            self.kernels.linear(normed, self.head, own)
        return logits

    def hidden_states(self, rows: Tensor) -> Tensor:
        """What the head reads, for these rows of the last `forward`."""
        last, normed = self.layers[-1], self._space.matrix("normed", len(rows), self.hidden)
        residual = self._rows_of("residual", self.hidden, rows)
        delta = self._finish_layer(last, residual, self._rows_of("mixed", last.mixer.width, rows))
        self.kernels.add_rms_norm(residual, delta, self.final_norm, self.eps, normed)
        return normed

    def _rows_of(self, name: str, width: int, rows: Tensor) -> Tensor:
        wanted = self._wanted.matrix(name, len(rows), width)
        self.kernels.gather(self._space.matrix(name, self._space.tokens, width), rows, wanted)
        return wanted

    def _finish_layer(self, layer: Layer, residual: Tensor, mixed: Tensor) -> Tensor:
        """Returns the feed-forward block's output, for the next norm to add."""
        space, normed = self._space, self._space.matrix("normed", len(residual), self.hidden)
        delta = space.matrix("delta", len(residual), self.hidden)
        with space.own_columns("delta", layer.mixer.output, delta) as own:
            self.kernels.linear(space.of_all_ranks("mixed", mixed), layer.mixer.output, own)
        self._normalise(delta, layer.mixer_output_norm)
        self.kernels.add_rms_norm(residual, delta, layer.feed_forward_norm, self.eps, normed)
        with space.own_columns("delta", layer.feed_forward.down, delta) as own:
            layer.feed_forward.feed(space, normed, own)
        self._normalise(delta, layer.feed_forward_output_norm)
        return delta

    def _normalise(self, x: Tensor, norm_weight: Tensor | None) -> None:
        if norm_weight is not None:
            self.kernels.add_rms_norm(x, None, norm_weight, self.eps, x)
