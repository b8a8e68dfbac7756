"""The fused decoder for the Llama family. A step is kernel calls and nothing else."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenspool.worker.kernels.interface import Attention, Batch, Cache, Kernels, Rotation, Weight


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

    def reserve(self, pages: int, tokens: int, logit_rows: int) -> None:
        kernels, layer = self.kernels, self.layers[0]
        hidden, attention = layer.down.outputs, layer.attention
        mixed = attention.heads * attention.head_size
        self.caches: list[Cache] = [kernels.new_cache(each, pages) for each in self.attentions]
        self._buffers = [
            torch.empty(tokens, width, dtype=kernels.activations, device=kernels.device)
            for width in (hidden, hidden, hidden, attention.qkv_size, mixed, layer.gate_up.outputs)
        ]
        self._logits = torch.empty(
            logit_rows, self.vocabulary, dtype=torch.float32, device=kernels.device
        )

    def forward(self, batch: Batch) -> Tensor:
        kernels, eps = self.kernels, self.eps
        tokens = len(batch.tokens)
        residual, normed, delta, qkv, mixed, gated = (each[:tokens] for each in self._buffers)

        kernels.embed(batch.tokens, self.embedding, residual)  # [tokens, hidden]
        for index, (layer, cache) in enumerate(zip(self.layers, self.caches, strict=True)):
            added = delta if index else None
            kernels.add_rms_norm(residual, added, layer.attention_gain, eps, normed)
            kernels.linear(normed, layer.qkv, qkv)
            kernels.rotate_and_store(qkv, layer.attention, layer.rotation, cache, batch)
            kernels.attend(qkv, layer.attention, cache, batch, mixed)

            if layer is self.layers[-1] and batch.logit_rows is not None:
                # The cache is complete, so the rest is only for the rows that need logits.
                if not (wanted := len(batch.logit_rows)):
                    return self._logits[:0]
                residual = residual.index_select(0, batch.logit_rows)  # [wanted, hidden]
                mixed = mixed.index_select(0, batch.logit_rows)
                normed, delta, gated = normed[:wanted], delta[:wanted], gated[:wanted]

            kernels.linear(mixed, layer.output, delta)
            kernels.add_rms_norm(residual, delta, layer.mlp_gain, eps, normed)
            kernels.gated_linear(normed, layer.gate_up, gated)
            kernels.linear(gated, layer.down, delta)

        kernels.add_rms_norm(residual, delta, self.final_gain, eps, normed)
        logits = self._logits[: len(normed)]  # [wanted, vocabulary]
        kernels.linear(normed, self.head, logits)
        return logits
