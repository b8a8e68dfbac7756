"""What a layer is made of: a mixer, in which tokens meet, and then a feed-forward block.

Each block is kernel calls and nothing else, on the buffers of a `Workspace`. With several ranks, a
block reads whole rows, and writes only this rank's heads or columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import Batch
from tokenspool.worker.kernels.layers import (
    Attention,
    Cache,
    Matmul,
    Recurrence,
    Rotation,
    Routing,
    States,
    Weight,
)
from tokenspool.worker.models.workspace import Workspace


@dataclass(slots=True)
class SelfAttention:
    qkv: Weight
    rotation: Rotation | None
    attention: Attention
    output: Weight
    gate: Weight | None = None  # The sigmoid of this matmul multiplies what attention gives.
    # These two are set when the decoder reserves its memory.
    table: int = 0
    cache: Cache | None = None

    @property
    def width(self) -> int:
        return self.attention.heads * self.attention.head_size

    def matmuls(self, hidden: int) -> Iterator[Matmul]:
        """The shapes to tune and check, except the output projection, which the decoder adds."""
        return (Matmul(hidden, each) for each in (self.qkv, self.gate) if each)

    def mix(self, space: Workspace, x: Tensor, batch: Batch, out: Tensor) -> None:
        """Run attention up to, but not including, the output projection."""
        assert self.cache
        kernels, qkv = space.kernels, space.linear("qkv", x, self.qkv)
        kernels.rotate_and_store(qkv, self.attention, self.rotation, self.cache, batch)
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

    def mix(self, space: Workspace, x: Tensor, batch: Batch, out: Tensor) -> None:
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
            kernels.linear(x, self.gate_up, own)
        kernels.linear(inner, self.down, out)
        if self.gate:
            kernels.sigmoid_gate(out, space.linear("gates", x, self.gate))


@dataclass(frozen=True, slots=True)
class Experts:
    router: Weight
    routing: Routing
    gate_up: Weight
    down: Weight
    shared: Dense | None = None  # Every token goes through this too.

    def matmuls(self, hidden: int) -> Iterator[Matmul]:
        """The router's and the shared expert's. The others run in `grouped_linear`."""
        yield Matmul(hidden, self.router, logits=True)
        if self.shared:
            yield from self.shared.matmuls(hidden)

    def feed(self, space: Workspace, x: Tensor, out: Tensor) -> None:
        kernels, routing, (tokens, columns) = space.kernels, self.routing, out.shape
        scores = space.matrix("scores", tokens, routing.experts, dtype=torch.float32)
        inner = space.matrix("inner", tokens, self.gate_up.all_outputs, routing.chosen)
        parts = space.matrix("parts", tokens, columns, routing.chosen)
        routes, shared = space.routes(routing, tokens), None

        kernels.linear(x, self.router, scores)
        kernels.route(scores, routing, routes)
        with space.own_columns("inner", self.gate_up, inner, routing.chosen) as own:
            kernels.grouped_linear(x, self.gate_up, routes, own)
        kernels.grouped_linear(inner, self.down, routes, parts)
        if self.shared:
            self.shared.feed(space, x, shared := space.matrix("shared", tokens, columns))
        kernels.mix_experts(parts, routes, shared, out)


Mixer = SelfAttention | DeltaNet
FeedForward = Dense | Experts
