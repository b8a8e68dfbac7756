"""What a layer is made of: a mixer, in which tokens meet, and then a feed-forward block.

Each block is kernel calls and nothing else, on the buffers of a `Workspace`. With several ranks, a
block reads whole rows, and writes only this rank's heads or columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import Batch
from tokenspool.worker.kernels.layers import (
    Activation,
    Attention,
    Cache,
    Matmul,
    Recurrence,
    Rotation,
    Routing,
    States,
    Weight,
)
from tokenspool.worker.models.rope import Turns
from tokenspool.worker.models.workspace import Workspace


@dataclass(slots=True)
class SelfAttention:
    qkv: Weight
    rotation: Rotation | None
    attention: Attention
    output: Weight
    gate: Weight | None = None  # The sigmoid of this matmul multiplies what attention gives.
    sees_whole_images: bool = False  # An image's tokens see each other, the later ones too.
    # These two are set when the decoder reserves its memory.
    table: int = 0
    cache: Cache | None = None

    @property
    def width(self) -> int:
        return self.attention.heads * self.attention.head_size

    def matmuls(self, hidden: int) -> Iterator[Matmul]:
        """The shapes to tune and check, except the output projection, which the decoder adds."""
        return (Matmul(hidden, each) for each in (self.qkv, self.gate) if each)

    def mix(self, space: Workspace, x: Tensor, batch: Batch, turns: Turns, out: Tensor) -> None:
        """Run attention up to, but not including, the output projection."""
        assert self.cache
        kernels, qkv = space.kernels, space.linear("qkv", x, self.qkv)
        rotation = self.rotation and turns.rotation(self.rotation)
        turned = replace(batch, positions=turns.rows)
        kernels.rotate_and_store(qkv, self.attention, rotation, self.cache, turned)
        batch = batch if self.sees_whole_images else replace(batch, last_seen=None)
        kernels.attend(qkv, self.attention, self.cache, batch, out)
        if self.gate:
            kernels.sigmoid_gate(out, space.linear("gates", x, self.gate))


@dataclass(slots=True)
class DeltaNet:
    inputs: list[Weight]  # More than one, if they are not quantised alike.
    recurrence: Recurrence
    output: Weight
    table: int = 0  # It uses no pages, so any table's batch will do.
    states: States | None = None  # Set when the decoder reserves its memory.

    @property
    def width(self) -> int:
        return self.recurrence.outputs

    def matmuls(self, hidden: int) -> Iterator[Matmul]:
        """The shapes to tune and check, except the output projection, which the decoder adds."""
        return (Matmul(hidden, each) for each in self.inputs)

    def mix(self, space: Workspace, x: Tensor, batch: Batch, turns: Turns, out: Tensor) -> None:
        """Run the recurrence up to, but not including, the output projection."""
        assert self.states
        inputs = space.linear("recurrent inputs", x, *self.inputs)
        space.kernels.recur(inputs, self.recurrence, self.states, batch, out)


@dataclass(frozen=True, slots=True)
class Dense:
    gate_up: Weight
    down: Weight
    gate: Weight | None = None  # One output, whose sigmoid multiplies the block's.

    def matmuls(self, hidden: int) -> Iterator[Matmul]:
        yield Matmul(hidden, self.gate_up)
        yield Matmul(self.gate_up.all_outputs, self.down)
        if self.gate:
            yield Matmul(hidden, self.gate)

    def feed(self, space: Workspace, x: Tensor, out: Tensor) -> None:
        kernels, inner = space.kernels, space.matrix("inner", len(x), self.gate_up.all_outputs)
        with space.own_columns("inner", self.gate_up, inner) as own:
            space.multiply(x, self.gate_up, own)
        space.multiply(inner, self.down, out)
        if self.gate:
            kernels.sigmoid_gate(out, space.linear("gates", x, self.gate))


@dataclass(frozen=True, slots=True)
class Experts:
    router: Weight
    routing: Routing
    gate_up: Weight
    down: Weight
    shared: Dense | None = None  # Every token goes through this too.
    scales: Tensor | None = None  # [experts] float32: multiplies each one's share

    def matmuls(self, hidden: int) -> Iterator[Matmul]:
        """The router's and the shared expert's. The others run in `grouped_linear`."""
        yield Matmul(hidden, self.router, logits=True)
        if self.shared:
            yield from self.shared.matmuls(hidden)

    def feed(
        self, space: Workspace, x: Tensor, out: Tensor, routed_by: Tensor | None = None
    ) -> None:
        kernels, routing, (tokens, columns) = space.kernels, self.routing, out.shape
        scores = space.matrix("scores", tokens, routing.experts, dtype=torch.float32)
        inner = space.matrix("inner", tokens, self.gate_up.all_outputs, routing.chosen)
        parts = space.matrix("parts", tokens, columns, routing.chosen)
        routes, shared = space.routes(routing, tokens), None

        space.multiply(x if routed_by is None else routed_by, self.router, scores)
        kernels.route(scores, routing, routes)
        if (scales := self.scales) is not None:
            kernels.in_order(lambda: routes.shares.mul_(scales[routes.experts]))
        with space.own_columns("inner", self.gate_up, inner, routing.chosen) as own:
            space.multiply(x, self.gate_up, own, routes)
        space.multiply(inner, self.down, parts, routes)
        if self.shared:
            self.shared.feed(space, x, shared := space.matrix("shared", tokens, columns))
        kernels.mix_experts(parts, routes, shared, out)


@dataclass(frozen=True, slots=True)
class ExpertsBeside:
    """Experts beside a layer's dense block, as in Gemma 4. Each of the two has norms of its own."""

    experts: Experts
    router_norm: Tensor
    input_norm: Tensor
    output_norm: Tensor
    dense_output_norm: Tensor

    def add(self, space: Workspace, residual: Tensor, eps: float, delta: Tensor) -> None:
        """`delta` holds the dense block's output, and afterwards that of both."""
        norm = space.kernels.add_rms_norm
        x, routed_by, out = (
            space.matrix(name, *delta.shape) for name in ("normed", "routed", "beside")
        )
        norm(residual, None, self.input_norm, eps, x)
        norm(residual, None, self.router_norm, eps, routed_by)
        with space.own_columns("delta", self.experts.down, out) as own:
            self.experts.feed(space, x, own, routed_by)
        norm(out, None, self.output_norm, eps, out)
        norm(delta, None, self.dense_output_norm, eps, delta)
        space.kernels.in_order(partial(delta.add_, out))


@dataclass(frozen=True, slots=True)
class LayerEmbedding:
    """A small embedding of each token for one layer alone, which gates a third block. Gemma 4's
    smaller models have these. Every rank has all of it."""

    table: Weight
    projection: Weight  # Of the model's input, to add to the table's row.
    projection_norm: Tensor
    gate: Weight
    output: Weight
    output_norm: Tensor

    @property
    def width(self) -> int:
        return self.gate.outputs

    def matmuls(self, hidden: int) -> Iterator[Matmul]:
        yield from (Matmul(hidden, each) for each in (self.projection, self.gate))
        yield Matmul(self.width, self.output)

    def look_up(self, space: Workspace, tokens: Tensor, embedded: Tensor, eps: float) -> None:
        """Leaves each token's in the buffer named "layer embedding"."""
        own = space.linear("layer embedding", embedded, self.projection)
        space.kernels.add_rms_norm(own, None, self.projection_norm, eps, own)
        space.embed(tokens, self.table, rows := space.matrix("gates", *own.shape))
        space.kernels.in_order(partial(own.add_, rows))

    def feed(self, space: Workspace, x: Tensor, eps: float, out: Tensor) -> None:
        kernels, gates = space.kernels, space.linear("gates", x, self.gate)
        kernels.activate(gates, Activation.GELU_TANH)
        kernels.in_order(partial(gates.mul_, space.matrix("layer embedding", *gates.shape)))
        space.multiply(gates, self.output, out)
        kernels.add_rms_norm(out, None, self.output_norm, eps, out)


Mixer = SelfAttention | DeltaNet
FeedForward = Dense | Experts
