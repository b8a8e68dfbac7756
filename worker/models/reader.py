"""From a checkpoint's tensors to blocks. A family says which blocks its layers have."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.interface import Kernels
from tokenspool.worker.kernels.layers import SILU, Attention, Gate, Rotation, Routing, Weight
from tokenspool.worker.models.blocks import Dense, Experts, FeedForward, Mixer, SelfAttention
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.rope import rope_table

Linear = tuple[Tensor, Tensor | None]  # A matrix [outputs, inputs], and its bias.


class Reader:
    """Names are those of a text model. Only one block's tensors are unpacked at any time."""

    def __init__(
        self, config: Any, tensors: Mapping[str, Tensor], kernels: Kernels, context: int
    ) -> None:
        self.config, self.kernels, self.context = config.get_text_config(), kernels, context
        self.hidden: int = self.config.hidden_size
        self.heads: int = self.config.num_attention_heads
        self.head_size: int = getattr(self.config, "head_dim", None) or self.hidden // self.heads
        self.unused = set(tensors)
        # A family changes these two before it reads anything.
        self.gains_from_zero = False  # A norm multiplies by 1 + its weight.
        self.residual_scale = 1.0  # Multiplies every block's output.
        self.rope_table = cache(self._rope_table)
        self._tensors = tensors
        self._tied = any(getattr(c, "tie_word_embeddings", False) for c in (config, self.config))

    def has(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def tensor(self, name: str, *shape: int) -> Tensor:
        """With no `shape`, it may have any."""
        if (stored := self._stored_name(name)) is None:
            raise SetupError(f"the checkpoint has no tensor named {name}")
        self.unused.discard(stored)
        tensor = self._tensors[stored]
        if shape and tensor.shape != shape:
            found = f"{stored} has shape {tuple(tensor.shape)}"
            raise SetupError(f"{found}; config.json implies {shape}")
        return tensor

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.tensor(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def gain(self, name: str, width: int | None = None) -> Tensor:
        weight = self.floats(f"{name}.weight", width or self.hidden)
        # In 16 bits, adding the 1 would round away most of the weight.
        return 1 + weight if self.gains_from_zero else weight.to(self.kernels.activations)

    def linear(self, prefix: str, inputs: int, biased: bool = False, **outputs: int) -> Linear:
        """One or more projections of the same input, as a single matrix."""
        sizes = {f"{prefix}.{name}": size for name, size in outputs.items()}
        matrix = torch.cat([self.tensor(f"{n}.weight", size, inputs) for n, size in sizes.items()])
        # transformers starts a bias at zero, and leaves it so if the checkpoint has none.
        if not (biased and any(self.has(f"{name}.bias") for name in sizes)):
            return matrix, None
        return matrix, torch.cat([self.tensor(f"{n}.bias", size) for n, size in sizes.items()])

    def block_output(self, matrix: Tensor, bias: Tensor | None) -> Weight:
        return replace(self.kernels.pack(matrix, bias), scale=self.residual_scale)

    def rotation(
        self, prefix: str, normed: bool = False, layer_type: str | None = None
    ) -> Rotation:
        if not normed:
            return Rotation(self.rope_table(layer_type))
        q, k = (self.gain(f"{prefix}.{each}_norm", self.head_size) for each in "qk")
        return Rotation(self.rope_table(layer_type), q, k, self.config.rms_norm_eps)

    def attention(
        self, window: int | None = None, scale: float | None = None, sinks: Tensor | None = None
    ) -> Attention:
        shape = self.heads, self.config.num_key_value_heads, self.head_size
        scale = self.head_size**-0.5 if scale is None else float(scale)
        return Attention(*shape, scale, window or 0, sinks=sinks)

    def self_attention(
        self,
        prefix: str,
        attention: Attention,
        rotation: Rotation | None,
        biased: bool = False,
        output_biased: bool | None = None,
    ) -> SelfAttention:
        q, kv = (heads * self.head_size for heads in (attention.heads, attention.kv_heads))
        qkv = self.linear(prefix, self.hidden, biased, q_proj=q, k_proj=kv, v_proj=kv)
        output_biased = biased if output_biased is None else output_biased
        output = self.block_output(*self.linear(prefix, q, output_biased, o_proj=self.hidden))
        return SelfAttention(self.kernels.pack(*qkv), rotation, attention, output)

    def dense(self, prefix: str, inner: int, biased: bool = False, gate: Gate = SILU) -> Dense:
        gate_up = self.linear(prefix, self.hidden, biased, gate_proj=inner, up_proj=inner)
        down = self.linear(prefix, inner, biased, down_proj=self.hidden)
        return Dense(
            replace(self.kernels.pack_gated(*gate_up), gate=gate), self.block_output(*down)
        )

    def experts(
        self, router: Linear, routing: Routing, gate_up: Linear, down: Linear, gate: Gate = SILU
    ) -> Experts:
        """The experts' matrices are stacked: [experts, outputs, inputs]."""
        if not 0 < routing.chosen <= routing.experts:
            choice = f"{routing.chosen} of {routing.experts} experts"
            raise SetupError(f"config.json has each token choose {choice}")
        first = replace(self.kernels.pack_gated(*gate_up), gate=gate)
        return Experts(self.kernels.pack(*router), routing, first, self.block_output(*down))

    def stacked_experts(
        self,
        prefix: str,
        count: int,
        inner: int,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        either_way: bool = False,
    ) -> tuple[Linear, Linear]:
        """Gate and up, and down. They are stored stacked already, or one by one under `names`.

        With `either_way`, a stack's shape tells whether its matrices are stored transposed.
        """

        def stack(name: str, *shape: int) -> Linear:
            if either_way and (stored := self.tensor(name)).shape != shape == stored.mT.shape:
                return stored.mT, None
            return self.tensor(name, *shape), None

        shapes = (count, 2 * inner, self.hidden), (count, self.hidden, inner)
        if self.has(f"{prefix}.gate_up_proj"):
            first = stack(f"{prefix}.gate_up_proj", *shapes[0])
            return first, stack(f"{prefix}.down_proj", *shapes[1])
        dtype, device = self.kernels.dtype, self.kernels.device
        gate_up, down = (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
        for index in range(count):
            for name, part in zip(names, (*gate_up[index].chunk(2), down[index]), strict=True):
                part.copy_(self.tensor(f"{prefix}.{index}.{name}.weight", *part.shape))
        return (gate_up, None), (down, None)

    def layer(self, prefix: str, mixer: Mixer, feed_forward: FeedForward) -> Layer:
        """With a norm before each block, under the usual names."""
        first, second = (self.gain(f"{prefix}.{n}_layernorm") for n in ("input", "post_attention"))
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
        ending = self.gain("model.norm"), head, self.config.rms_norm_eps
        return Decoder(self.kernels, embedding, layers, *ending, self.context)

    def _embedding_and_head(self) -> tuple[Weight, Weight]:
        """As in transformers, the two are tied only if the checkpoint does not tell them apart."""
        names = "model.embed_tokens.weight", "lm_head.weight"
        shape = self.config.vocab_size, self.hidden
        if self._tied:
            found = [self.tensor(name, *shape) for name in names if self.has(name)]
            if found and (len(found) == 1 or found[0].equal(found[1])):
                shared = self.kernels.pack(found[0], None)
                return shared, shared
        first, second = (self.kernels.pack(self.tensor(name, *shape), None) for name in names)
        return first, second

    def _rope_table(self, layer_type: str | None) -> Tensor:
        table = rope_table(self.config, self.head_size, self.context, layer_type)
        return table.to(self.kernels.device)

    def _stored_name(self, name: str) -> str | None:
        """A model saved without its head has no prefix, and a multimodal one has a longer one."""
        bare = name.removeprefix("model.")
        spellings = name, bare, f"model.language_model.{bare}", f"language_model.{name}"
        return next((each for each in spellings if each in self._tensors), None)
