"""The native decoder, which every family fills with its own layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Activation, Cache, Matmul, States, Weight
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.blocks import (
    DeltaNet,
    ExpertsBeside,
    FeedForward,
    LayerEmbedding,
    Mixer,
    SelfAttention,
)
from tokenspool.worker.models.cache_layout import cache_layout
from tokenspool.worker.models.interface import ImageRows
from tokenspool.worker.models.ranks import Ranks
from tokenspool.worker.models.rope import Turns, TurnsInSpace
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
    beside: ExpertsBeside | None = None
    embedding: LayerEmbedding | None = None
    scale: float = 1.0  # Multiplies the residual stream at the layer's end.

    @property
    def feed_forwards(self) -> list[FeedForward]:
        return [self.feed_forward, self.beside.experts] if self.beside else [self.feed_forward]

    def matmuls(self, hidden: int, ranks: int) -> Iterator[Matmul]:
        for block in self.mixer, *self.feed_forwards, self.embedding:
            yield from block.matmuls(hidden) if block else ()
        yield Matmul(self.mixer.width * ranks, self.mixer.output)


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
    adapters: Adapters | None = None
    rope_sections: tuple[int, ...] = ()  # For M-RoPE.
    logit_cap: float = 0  # Logits become cap * tanh(logit), where the head has divided by the cap.
    image_token: int = 0  # What an image's rows look up, wherever their own token would be read.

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
        every = [
            each for layer in self.layers for each in layer.matmuls(self.hidden, self.ranks.size)
        ]
        return [*every, Matmul(self.hidden, self.head, logits=True)]

    def reserve(self, pages: int, tokens: int, logit_rows: int, states: int = 1) -> None:
        kernels, layout = self.kernels, self.layout
        self.caches: list[Cache] = [kernels.new_cache(each, pages) for each in layout.caches]
        for at, each in enumerate(self._attending):
            each.table = layout.places[at].table
            each.cache = layout.cache_of(at, each.attention, self.caches, kernels)
        for recurrent in self._recurrent:
            recurrent.states = States.empty(states, recurrent.recurrence, kernels.device)
        self._space, self._wanted = (
            Workspace(kernels, self.ranks, rows) for rows in (tokens, logit_rows)
        )
        self.adapter_slots = self._space.adapters

    def forward(
        self,
        batches: Sequence[Batch],
        logit_rows: Tensor,
        rope_positions: Tensor | None = None,
        images: ImageRows | None = None,
    ) -> None:
        """Stops inside the last layer's mixer: the rest is only for rows that need logits."""
        kernels, space, tokens = self.kernels, self._space, batches[0].tokens
        residual = self._embed(tokens, images)
        normed, delta = space.matrix("normed", len(tokens), self.hidden), None
        positions = batches[0].positions if rope_positions is None else rope_positions
        turns = self._turns(positions, images)
        for index, layer in enumerate(self.layers):
            mixed = space.matrix("mixed", len(tokens), layer.mixer.width)
            kernels.add_rms_norm(residual, delta, layer.mixer_norm, self.eps, normed)
            layer.mixer.mix(space, normed, batches[layer.mixer.table], turns, mixed)
            if layer.embedding:
                embedded = space.matrix("embedded", len(tokens), self.hidden)
                layer.embedding.look_up(space, tokens, embedded, self.eps)
            if layer is not self.layers[-1]:
                delta = self._finish_layer(space, layer, residual, mixed)
                if images and index + 1 < len(images.embeddings):
                    residual[images.rows] += images.embeddings[index + 1]

    def logits(self, logit_rows: Tensor, images: ImageRows | None = None) -> Tensor:
        normed, space = self.hidden_states(logit_rows, images), self._wanted
        logits = space.matrix("logits", len(normed), self.vocabulary, dtype=torch.float32)
        with space.own_columns("logits", self.head, logits) as own:
            space.multiply(normed, self.head, own)
        if self.logit_cap:
            self.kernels.activate(logits, Activation.TANH)
            self.kernels.in_order(partial(logits.mul_, self.logit_cap))
        return logits

    def hidden_states(self, rows: Tensor, images: ImageRows | None = None) -> Tensor:
        """What the head reads, for these rows of the last `forward`."""
        last, space = self.layers[-1], self._wanted
        if self.adapters:
            slots = self._space.adapters[:, None], space.adapters[: len(rows), None]
            self.kernels.gather(slots[0], rows, slots[1])
        if last.embedding:
            self._rows_of("layer embedding", last.embedding.width, rows)
        residual = self._rows_of("residual", self.hidden, rows)
        mixed = self._rows_of("mixed", last.mixer.width, rows)
        delta = self._finish_layer(space, last, residual, mixed)
        if images and len(self.layers) < len(images.embeddings):
            ours, theirs = torch.nonzero(rows[:, None] == images.rows, as_tuple=True)
            residual[ours] += images.embeddings[len(self.layers), theirs]
        normed = space.matrix("normed", len(rows), self.hidden)
        self.kernels.add_rms_norm(residual, delta, self.final_norm, self.eps, normed)
        return normed

    def _embed(self, tokens: Tensor, images: ImageRows | None) -> Tensor:
        space = self._space
        residual = space.matrix("residual", len(tokens), self.hidden)
        if images:
            tokens.index_fill_(0, images.rows, self.image_token)
        space.embed(tokens, self.embedding, residual)
        if images:
            residual.index_copy_(0, images.rows, images.embeddings[0])
        if self.layers[0].embedding:
            embedded = space.matrix("embedded", len(tokens), self.hidden)
            self.kernels.in_order(partial(embedded.copy_, residual))
        return residual

    def _turns(self, positions: Tensor, images: ImageRows | None) -> Turns:
        if images is None or images.grid is None:
            return Turns(positions)
        in_space = positions[:, None].repeat(1, 3)
        in_space[images.rows, 1:] = images.grid
        return TurnsInSpace(in_space, self.rope_sections)

    def _rows_of(self, name: str, width: int, rows: Tensor) -> Tensor:
        wanted = self._wanted.matrix(name, len(rows), width)
        self.kernels.gather(self._space.matrix(name, self._space.tokens, width), rows, wanted)
        return wanted

    def _finish_layer(
        self, space: Workspace, layer: Layer, residual: Tensor, mixed: Tensor
    ) -> Tensor | None:
        """Returns what the next norm has yet to add to the residual stream."""
        kernels, normed = self.kernels, space.matrix("normed", len(residual), self.hidden)
        delta = space.matrix("delta", len(residual), self.hidden)
        with space.own_columns("delta", layer.mixer.output, delta) as own:
            space.multiply(space.of_all_ranks("mixed", mixed), layer.mixer.output, own)
        self._normalise(delta, layer.mixer_output_norm)
        kernels.add_rms_norm(residual, delta, layer.feed_forward_norm, self.eps, normed)
        with space.own_columns("delta", layer.feed_forward.down, delta) as own:
            layer.feed_forward.feed(space, normed, own)
        if layer.beside:
            layer.beside.add(space, residual, self.eps, delta)
        self._normalise(delta, layer.feed_forward_output_norm)
        if layer.embedding:
            kernels.in_order(partial(residual.add_, delta))
            layer.embedding.feed(space, residual, self.eps, delta)
        if layer.scale == 1:
            return delta
        kernels.in_order(lambda: residual.add_(delta).mul_(layer.scale))
        return None

    def _normalise(self, x: Tensor, norm_weight: Tensor | None) -> None:
        if norm_weight is not None:
            self.kernels.add_rms_norm(x, None, norm_weight, self.eps, x)
