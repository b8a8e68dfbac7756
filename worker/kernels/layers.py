"""A model's layers as the kernels take them: shapes, weights, and what they keep between steps."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from tokenspool.worker.kernels.lora import Lora
from tokenspool.worker.kernels.quantised import Matrix, kind_of

# The convolution before a recurrence sees this many positions, its own included.
TAPS = 4


class Gate(NamedTuple):
    """The activation of a gated matmul: g * sigmoid(slope * g + cubic * g ** 3) * (up + shift).

    Before that, g is cut off above `limit`, and up on both sides. The defaults give SiLU.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Gate()
# With the tanh approximation, since (1 + tanh(x)) / 2 is sigmoid(2 * x).
GELU = Gate(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class Activation(IntEnum):
    """Of a matmul that has no gate."""

    GELU = 0  # The exact one, with the error function.
    TANH = 1
    RELU = 2
    GELU_TANH = 3  # The approximation that `GELU` above is for a gate.


class LayerNorm(NamedTuple):
    weight: Tensor  # [size] float32
    bias: Tensor
    eps: float


class Reduction(IntEnum):
    """How the rows of a text become one vector."""

    MEAN = 0
    MAX = 1
    SUM_OVER_ROOT = 2  # The sum, over the square root of the number of rows.
    MEAN_BY_POSITION = 3  # Each row weighs as much as its position, counted from 1.


@dataclass(frozen=True, slots=True)
class Weight:
    """A linear layer, laid out as its back end likes. Experts have one more axis, in front."""

    matrix: Matrix
    bias: Tensor | None
    outputs: int
    gate: Gate | None = None  # With one, `matrix` has twice `outputs` rows: gate, and then up.
    scale: float = 1.0  # Multiplies the results of an embedding, or of a matmul with no gate.
    shared_outputs: int = 0  # If ranks share the layer, how many it has; `outputs` are this rank's.
    lora: Lora | None = None  # Only if the worker has adapters.

    @property
    def all_outputs(self) -> int:
        return self.shared_outputs or self.outputs

    @property
    def kind(self) -> Hashable:
        """Two weights of one kind run the same code."""
        return tuple(self.matrix.shape), kind_of(self.matrix), self.bias is not None, self.gate


class Matmul(NamedTuple):
    """One of a model's matmuls."""

    inputs: int
    weight: Weight
    logits: bool = False  # Its results are float32, whatever the activations are.


class Routing(NamedTuple):
    """How tokens choose experts: each takes the `chosen` that score highest."""

    experts: int
    chosen: int
    normalised: bool = True  # The softmax is over the chosen experts, and not over all.


class Routes(NamedTuple):
    """A step's choices of experts. Sorted by expert and then by row, each has a place."""

    experts: Tensor  # [rows, chosen] int32, best first, the lowest first on a tie
    shares: Tensor  # [rows, chosen] float32: the weight of each one's output
    places: Tensor  # [rows, chosen] int32
    rows: Tensor  # [rows * chosen] int32: whose choice is at each place
    starts: Tensor  # [experts + 1] int32: each expert's first place

    @staticmethod
    def empty(rows: int, routing: Routing, device: torch.device) -> "Routes":
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        shape = rows, routing.chosen
        by_row = zeros(*shape), zeros(*shape, dtype=torch.float32), zeros(*shape)
        return Routes(*by_row, zeros(rows * routing.chosen), zeros(routing.experts + 1))

    def first(self, rows: int) -> "Routes":
        by_row = self.experts[:rows], self.shares[:rows], self.places[:rows]
        return Routes(*by_row, self.rows[: rows * self.experts.shape[1]], self.starts)


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer's attention. Two are equal if they have the same shape."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # A token sees this many positions, its own included; 0 for all.
    soft_cap: float = 0.0  # Scores become cap * tanh(score / cap); 0 for none.
    # [heads] float32: one more score in each softmax, which takes its share and adds no value.
    sinks: Tensor | None = field(default=None, compare=False, repr=False)
    # If ranks share the layer, how many it has; `kv_heads` are this rank's.
    shared_kv_heads: int = field(default=0, repr=False)
    # Otherwise a row holds only Q, and the layer reads the keys and values of an earlier one.
    stores: bool = field(default=True, repr=False)

    @property
    def group(self) -> int:
        """How many heads share a KV head."""
        return self.heads // self.kv_heads

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads * self.stores) * self.head_size


@dataclass(frozen=True, slots=True)
class Rotation:
    """What is done to each Q and K head before attention: an optional RMSNorm, then RoPE."""

    # [context, width] float32: each position's cosines, then its sines. RoPE turns the first
    # `width` values of a head, and leaves any others as they are.
    table: Tensor
    q_norm: Tensor | None = None  # [head_size]
    k_norm: Tensor | None = None
    eps: float = 0.0
    q_scales: Tensor | None = None  # [context] float32: multiplies Q at each position
    v_normed: bool = False  # Each V head goes through an RMSNorm that has no weight.

    @property
    def kind(self) -> Hashable:
        """Two rotations of one kind run the same code."""
        return self.table.shape[1], self.q_norm is None, self.q_scales is None, self.v_normed


class Cache(NamedTuple):
    """One layer's pages, in order, each as its back end likes. What is unwritten may be NaN.

    There may be a gap between two pages, in which another layer has its own.
    """

    keys: Tensor
    values: Tensor

    def part(self, index: int, like: "Cache") -> "Cache":
        """A cache in the same memory, whose smaller pages are the `index`-th part of these."""
        shapes = (each.shape[1:] for each in like)
        parts = (
            whole.flatten(1).narrow(1, index * shape.numel(), shape.numel()).unflatten(1, shape)
            for whole, shape in zip(self, shapes, strict=True)
        )
        return Cache(*parts)


@dataclass(frozen=True, slots=True)
class Recurrence:
    """One layer's gated delta rule. Two are equal if they have the same shape.

    In place of a KV cache, each head has a matrix that maps keys to values. Every token lets it
    fade, corrects what it gives for the token's key, and then reads it with the token's query.

    A row of its input holds Q, K and V, which first go through a causal convolution; the gates of
    the output; and for each head, how strongly to correct, and then how far to fade.
    """

    key_heads: int
    heads: int  # Of values. Consecutive ones share a head of keys and queries.
    key_size: int
    value_size: int
    eps: float
    # All are float32.
    taps: Tensor = field(compare=False)  # [TAPS, convolved], the oldest position's first
    rates: Tensor = field(compare=False)  # [heads] fading is exp(-rate * softplus(input + offset))
    offsets: Tensor = field(compare=False)  # [heads]
    norm_weight: Tensor = field(compare=False)  # [value_size] of the RMSNorm of each head's output

    @property
    def outputs(self) -> int:
        return self.heads * self.value_size

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.key_size + self.outputs

    @property
    def inputs(self) -> int:
        return self.convolved + self.outputs + 2 * self.heads

    @property
    def state_bytes(self) -> int:
        return 4 * ((TAPS - 1) * self.convolved + self.key_size * self.outputs)


class States(NamedTuple):
    """What one recurrent layer remembers of some prefixes, in float32. State 0 stays all zeros."""

    tails: Tensor  # [states, TAPS - 1, convolved] the convolution's last inputs, the oldest first
    matrices: Tensor  # [states, heads, key_size, value_size]

    @staticmethod
    def empty(states: int, recurrence: Recurrence, device: torch.device) -> "States":
        tail = TAPS - 1, recurrence.convolved
        matrix = recurrence.heads, recurrence.key_size, recurrence.value_size
        both = States(*(torch.empty(states, *each, device=device) for each in (tail, matrix)))
        for each in both:
            each[0] = 0
        return both
