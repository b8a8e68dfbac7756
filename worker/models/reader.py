"""From a checkpoint's tensors to blocks. A family says which blocks its layers have."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import SILU, Attention, Gate, Rotation, Routing, Weight
from tokenspool.worker.kernels.quantised import (
    Format,
    Matrix,
    Quantised,
    dequantised,
    stacked,
)
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.blocks import Dense, Experts, FeedForward, Mixer, SelfAttention
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.files.checkpoint import is_tied
from tokenspool.worker.models.linear import Linear, Projection
from tokenspool.worker.models.ranks import Ranks
from tokenspool.worker.models.rope import rope_sections, rope_table
from tokenspool.worker.models.schemes import scheme_of
from tokenspool.worker.models.tensors import Stored, Transposed


class Reader:
    """Reads tensors by the names that a text-only model gives them, one block at a time."""

    def __init__(
        self,
        config: Any,
        stored: Stored,
        kernels: Kernels,
        context: int,
        ranks: Ranks,
        quantize: Format | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        """`quantize` applies to whatever goes through `packed` or `packed_heads`."""
        self.quantize, self._adapters = quantize, adapters
        self.config, self.kernels, self.context = config.get_text_config(), kernels, context
        self.ranks, self.has, self.tensor = ranks, stored.has, stored.tensor
        self.ignore = stored.ignore
        self.hidden: int = self.config.hidden_size
        self.heads: int = self.config.num_attention_heads
        self.shape_heads_as(
            self.config.per_layer_config[0] if self.config.is_heterogeneous else self.config
        )
        # A family changes these two before it reads anything.
        self.zero_centred_norms = False  # A norm multiplies by 1 + its weight.
        self.residual_scale = 1.0  # Multiplies every block's output.
        self.rope_table = cache(self._rope_table)
        self._stored, self._scheme, self._tied = stored, scheme_of(config), is_tied(config)

    def shape_heads_as(self, config: Any) -> None:
        """For a family whose layers differ in this: call it with each one's own configuration."""
        self.head_size: int = getattr(config, "head_dim", None) or self.hidden // self.heads
        self.kv_heads: int = getattr(config, "num_key_value_heads", None) or self.heads

    def quantised(self, name: str, *shape: int) -> Quantised | None:
        return self._scheme(self._stored, name, shape) if self._scheme else None

    def matrix(self, name: str, *shape: int) -> Matrix:
        return self.quantised(name, *shape) or self.tensor(name, *shape)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.tensor(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def norm_weight(self, name: str, width: int | None = None) -> Tensor:
        weight = self.floats(f"{name}.weight", width or self.hidden)
        # In 16 bits, adding the 1 would round away most of the weight.
        return 1 + weight if self.zero_centred_norms else weight.to(self.kernels.activations)

    def linear(self, prefix: str, inputs: int, biased: bool = False, **outputs: int) -> Linear:
        """One or more projections of the same input, as a single matrix."""
        sizes = {f"{prefix}.{name}": size for name, size in outputs.items()}
        # transformers starts a bias at zero, and leaves it so if the checkpoint has none.
        biased = biased and any(self.has(f"{name}.bias") for name in sizes)

        def one(name: str, size: int) -> Linear:
            matrix = self.matrix(f"{name}.weight", size, inputs)
            return Linear.of(name, matrix, self.tensor(f"{name}.bias", size) if biased else None)

        return Linear.joining([one(*each) for each in sizes.items()])

    def pack(self, linear: Linear, gate: Gate | None = None) -> Weight:
        """As it is: whole, and not quantised further."""
        weight = self.kernels.pack(linear.matrix, linear.bias, gate)
        return replace(weight, lora=self._adapters.place(linear.runs()) if self._adapters else None)

    def packed(self, linear: Linear, gate: Gate | None = None) -> Weight:
        """Pack this rank's share of the outputs. With a `gate`, the matrix has gate above up."""
        linear, halves, outputs = self.in_integers(linear, self.quantize), 2 if gate else 1, 0
        if self.ranks.size > 1:
            outputs = linear.outputs // halves
            linear = linear.select(self.ranks.outputs(outputs, halves))
        return replace(self.pack(linear, gate), shared_outputs=outputs)

    def own_heads(self, linear: Linear, *parts: tuple[int, int]) -> Linear:
        """This rank's rows, of a matrix whose `parts` are each so many heads of some size."""
        if self.ranks.size == 1:
            return linear
        every = torch.arange(linear.outputs).split_with_sizes([n * size for n, size in parts])
        by_head = [rows.view(part) for rows, part in zip(every, parts, strict=True)]
        own = [each[self.ranks.heads(len(each), True)].flatten() for each in by_head]
        return linear.select(torch.cat(own))

    def packed_heads(self, linear: Linear, *parts: tuple[int, int]) -> Weight:
        return self.pack(self.own_heads(self.in_integers(linear, self.quantize), *parts))

    def block_output(self, linear: Linear) -> Weight:
        return replace(self.packed(linear), scale=self.residual_scale)

    def rotation(
        self, prefix: str, normed: bool = False, layer_type: str | None = None
    ) -> Rotation:
        if not normed:
            return Rotation(self.rope_table(layer_type))
        q, k = (self.norm_weight(f"{prefix}.{each}_norm", self.head_size) for each in "qk")
        return Rotation(self.rope_table(layer_type), q, k, self.config.rms_norm_eps)

    def attention(
        self, window: int | None = None, scale: float | None = None, sinks: Tensor | None = None
    ) -> Attention:
        """The shape of a layer's attention, counting only this rank's heads."""
        kv_heads = self.kv_heads
        own, own_kv = self.ranks.heads(self.heads), self.ranks.heads(kv_heads, copied=True)
        shape = own.stop - own.start, own_kv.stop - own_kv.start, self.head_size
        scale = self.head_size**-0.5 if scale is None else float(scale)
        sinks = None if sinks is None else sinks[own].clone()
        shared = kv_heads if self.ranks.size > 1 else 0
        return Attention(*shape, scale, window or 0, sinks=sinks, shared_kv_heads=shared)

    def self_attention(
        self,
        prefix: str,
        attention: Attention,
        rotation: Rotation | None,
        biased: bool = False,
        output_biased: bool | None = None,
    ) -> SelfAttention:
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        qkv = self.linear(prefix, self.hidden, biased, q_proj=q, k_proj=kv, v_proj=kv)
        output_biased = biased if output_biased is None else output_biased
        output = self.block_output(self.linear(prefix, q, output_biased, o_proj=self.hidden))
        return SelfAttention(self.qkv(qkv), rotation, attention, output)

    def qkv(self, linear: Linear) -> Weight:
        q, kv = (self.heads, self.head_size), (self.kv_heads, self.head_size)
        return self.packed_heads(linear, q, kv, kv)

    def dense(self, prefix: str, inner: int, biased: bool = False, gate: Gate = SILU) -> Dense:
        gate_up = self.linear(prefix, self.hidden, biased, gate_proj=inner, up_proj=inner)
        down = self.linear(prefix, inner, biased, down_proj=self.hidden)
        return Dense(self.packed(gate_up, gate), self.block_output(down))

    def experts(
        self, router: Linear, routing: Routing, gate_up: Linear, down: Linear, gate: Gate = SILU
    ) -> Experts:
        """The experts' matrices are stacked: [experts, outputs, inputs]."""
        if not 0 < routing.chosen <= routing.experts:
            choice = f"{routing.chosen} of {routing.experts} experts"
            raise SetupError(f"config.json has each token choose {choice}")
        first = self.packed(gate_up, gate)
        return Experts(self.pack(router), routing, first, self.block_output(down))

    def mixture(self, prefix: str, routing: Routing, inner: int, **how: Any) -> Experts:
        """A router named `gate`, and the `stacks` named `experts`."""
        router = self.linear(prefix, self.hidden, gate=routing.experts)
        stacks = self.stacks(f"{prefix}.experts", routing.experts, inner, **how)
        return self.experts(router, routing, *stacks)

    def stacks(
        self,
        experts: str,
        count: int,
        inner: int,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        either_way: bool = False,
    ) -> tuple[Linear, Linear]:
        """The experts' gate and up, and their down: stored stacked, or one by one under `names`.

        With `either_way`, a stack's shape tells whether its matrices are stored transposed.
        """

        def stack(name: str, *shape: int) -> Matrix:
            stored = self._stored
            if either_way and (found := stored.peek(name)).shape != shape == found.mT.shape:
                stored = Transposed(stored)
            quantised = self._scheme(stored, name, shape) if self._scheme else None
            return quantised or stored.tensor(name, *shape)

        if self.has(f"{experts}.gate_up_proj"):
            gate_up = stack(f"{experts}.gate_up_proj", count, 2 * inner, self.hidden)
            down = stack(f"{experts}.down_proj", count, self.hidden, inner)
        else:
            each = [f"{experts}.{index}" for index in range(count)]
            halves, last = dict.fromkeys(names[:2], inner), {names[2]: self.hidden}
            gate_up = stacked(
                [self.linear(one, self.hidden, False, **halves).matrix for one in each]
            )
            down = stacked([self.linear(one, inner, False, **last).matrix for one in each])
        return Linear.of(f"{experts}.gate_up_proj", gate_up), Linear.of(
            f"{experts}.down_proj", down
        )

    def layer(self, prefix: str, mixer: Mixer, feed_forward: FeedForward) -> Layer:
        """Make a layer, reading the norm before each block under its usual name."""
        first, second = (
            self.norm_weight(f"{prefix}.{n}_layernorm") for n in ("input", "post_attention")
        )
        return Layer(first, mixer, second, feed_forward)

    def decoder(
        self, layer: Callable[[int, str], Layer], embedding_scale: float = 1, logit_scale: float = 1
    ) -> Decoder:
        """`layer` is given each layer's index, and the prefix of its tensors."""
        embedding, head = self._embedding_and_head()
        if (embedding_scale, logit_scale) != (1, 1):
            embedding = replace(embedding, scale=float(embedding_scale))
            head = replace(head, scale=float(logit_scale))
        layers = [layer(i, f"model.layers.{i}") for i in range(self.config.num_hidden_layers)]
        final_norm, eps = self.norm_weight("model.norm"), self.config.rms_norm_eps
        return Decoder(
            *(self.kernels, embedding, layers, final_norm, head, eps, self.context, self.ranks),
            adapters=self._adapters,
            rope_sections=rope_sections(self.config),
        )

    def _embedding_and_head(self) -> tuple[Weight, Weight]:
        """As in transformers, the two are tied only if the checkpoint does not tell them apart."""
        names = "model.embed_tokens.weight", "lm_head.weight"
        shape = self.config.vocab_size, self.hidden
        head = self.quantised(names[1], *shape)

        def packed(matrix: Matrix, name: str = "lm_head") -> Weight:
            """Every output rests on these two, so they never have under 8 bits."""
            linear = Linear.of(name, matrix)
            return self.packed(self.in_integers(linear, self.quantize and Format.INT8))

        def as_embedding(weight: Weight) -> Weight:
            """Every rank has all of its adapters, which add to a token's whole row."""
            runs = [(Projection("model.embed_tokens", *shape[::-1]), torch.arange(self.hidden))]
            return replace(weight, lora=self._adapters.place(runs) if self._adapters else None)

        if self._tied and head is None:
            found = [self.matrix(name, *shape) for name in names if self.has(name)]
            if found and (len(found) == 1 or torch.equal(*map(dequantised, found))):
                shared = packed(dequantised(found[0]))
                return as_embedding(shared), shared
        embedding = packed(dequantised(self.matrix(names[0], *shape)), names[0])
        return as_embedding(embedding), packed(head or self.tensor(names[1], *shape))

    def in_integers(self, linear: Linear, format: Format | None) -> Linear:
        """The result depends on all rows, so this comes before ranks take their shares."""
        if format and isinstance(linear.matrix, Tensor):
            return replace(linear, matrix=self.kernels.quantise(linear.matrix, format))
        return linear

    def _rope_table(self, layer_type: str | None) -> Tensor:
        table = rope_table(self.config, self.head_size, self.context, layer_type)
        return table.to(self.kernels.device)
