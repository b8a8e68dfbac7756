"""Gemma 3: a norm on both sides of each block, and a RoPE table for each kind of layer."""

import torch

from tokenspool.worker.kernels.layers import GELU
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.files.checkpoint import window_of
from tokenspool.worker.models.reader import Reader

NORMS = "input", "pre_feedforward", "post_attention", "post_feedforward"


def build(reader: Reader) -> Decoder:
    config, reader.zero_centred_norms = reader.config, True

    def layer(index: int, name: str) -> Layer:
        prefix = f"{name}.self_attn"
        attention = reader.attention(window_of(config, index), config.query_pre_attn_scalar**-0.5)
        rotation = reader.rotation(prefix, normed=True, layer_type=config.layer_types[index])
        mixer = reader.self_attention(prefix, attention, rotation, config.attention_bias)
        mixer.sees_whole_images = True
        dense = reader.dense(f"{name}.mlp", config.intermediate_size, gate=GELU)
        first, second, *of_outputs = (
            reader.norm_weight(f"{name}.{each}_layernorm") for each in NORMS
        )
        return Layer(first, mixer, second, dense, of_outputs[0], of_outputs[1])

    return reader.decoder(layer, embedding_scale=embedding_scale(reader, reader.hidden))


def embedding_scale(reader: Reader, width: int) -> float:
    """transformers rounds it to the weights' type."""
    return torch.tensor(width**0.5).to(reader.kernels.dtype).item()


FAMILY = Family(
    build,
    model_types={"gemma3_text"},
    wrappers={"gemma3"},
    settings={"attention_bias", "sliding_window", "query_pre_attn_scalar"},
    fixed={"hidden_activation": "gelu_pytorch_tanh"},
)
