"""The fused decoder for the Llama family. A step is kernel calls and nothing else."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import (
    Attention,
    Batch,
    Cache,
    Kernels,
    Product,
    Rotation,
    Weight,
)


@dataclass(frozen=True, slots=True)
class Layer:
    attention_gain: Tensor
    qkv: Weight
    rotation: Rotation
    attention: Attention
    output: Weight
    mlp_gain: Tensor
    gate_up: Weight
    down: Weight


@dataclass
class Decoder:
    kernels: Kernels
    embedding: Weight
    layers: list[Layer]
    final_gain: Tensor
    head: Weight
    eps: float
    context: int

    def __post_init__(self) -> None:
        self.vocabulary = self.head.outputs
        self.attentions = [layer.attention for layer in self.layers]
        self.capturable = True

    @property
    def products(self) -> list[Product]:
        """One of each shape."""
        layer = self.layers[0]
        hidden = layer.down.outputs
        return [
            Product(hidden, layer.qkv),
            Product(layer.attention.heads * layer.attention.head_size, layer.output),
            Product(hidden, layer.gate_up, gated=True),
            Product(layer.gate_up.outputs, layer.down),
            Product(hidden, self.head, logits=True),
        ]

    def reserve(self, pages: int, tokens: int, logit_rows: int) -> None:
        kernels, layer = self.kernels, self.layers[0]
        hidden, attention = layer.down.outputs, layer.attention
        mixed = attention.heads * attention.head_size

        def matrix(rows: int, columns: int, dtype: torch.dtype = kernels.activations) -> Tensor:
            return torch.empty(rows, columns, dtype=dtype, device=kernels.device)

        self.caches: list[Cache] = [kernels.new_cache(each, pages) for each in self.attentions]
        self._residual, self._normed, self._delta = (matrix(tokens, hidden) for _ in range(3))
        self._qkv, self._mixed = matrix(tokens, attention.qkv_size), matrix(tokens, mixed)
        self._gated = matrix(tokens, layer.gate_up.outputs)
        self._wanted = matrix(logit_rows, hidden), matrix(logit_rows, mixed)
        self._logits = matrix(logit_rows, self.vocabulary, torch.float32)

    def forward(self, batch: Batch, logit_rows: Tensor) -> None:
        """Stops after the last layer's attention: the rest is only for rows that need logits."""
        kernels, tokens = self.kernels, len(batch.tokens)
        residual, normed = self._residual[:tokens], self._normed[:tokens]  # [tokens, hidden]
        qkv, mixed, delta = self._qkv[:tokens], self._mixed[:tokens], None

        kernels.embed(batch.tokens, self.embedding, residual)
        for layer, cache in zip(self.layers, self.caches, strict=True):
            kernels.add_rms_norm(residual, delta, layer.attention_gain, self.eps, normed)
            kernels.linear(normed, layer.qkv, qkv)
            kernels.rotate_and_store(qkv, layer.attention, layer.rotation, cache, batch)
            kernels.attend(qkv, layer.attention, cache, batch, mixed)
            if layer is not self.layers[-1]:
                delta = self._finish_layer(layer, residual, mixed)

    def logits(self, logit_rows: Tensor) -> Tensor:
        kernels, rows = self.kernels, len(logit_rows)
        residual, mixed = (each[:rows] for each in self._wanted)
        normed, logits = self._normed[:rows], self._logits[:rows]

        kernels.gather(self._residual, logit_rows, residual)  # [rows, hidden]
        kernels.gather(self._mixed, logit_rows, mixed)
        delta = self._finish_layer(self.layers[-1], residual, mixed)
        kernels.add_rms_norm(residual, delta, self.final_gain, self.eps, normed)
        kernels.linear(normed, self.head, logits)  # [rows, vocabulary]
        return logits

    def _finish_layer(self, layer: Layer, residual: Tensor, mixed: Tensor) -> Tensor:
        """What follows attention. Returns the MLP's output, for the next norm to add."""
        kernels, rows = self.kernels, len(residual)
        normed, gated, delta = self._normed[:rows], self._gated[:rows], self._delta[:rows]
        kernels.linear(mixed, layer.output, delta)
        kernels.add_rms_norm(residual, delta, layer.mlp_gain, self.eps, normed)
        kernels.gated_linear(normed, layer.gate_up, gated)
        kernels.linear(gated, layer.down, delta)
        return delta
