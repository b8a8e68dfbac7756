"""Ministral 3: Mistral, with queries that grow once a job passes the original context."""

import math
from dataclasses import replace

import torch

from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config, rope = reader.config, reader.config.rope_parameters
    growth, original = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    scales = [1 + growth * math.log(1 + at // original) for at in range(reader.context)]
    q_scales = torch.tensor(scales, dtype=torch.float32, device=reader.kernels.device)

    def layer(index: int, name: str) -> Layer:
        prefix = f"{name}.self_attn"
        rotation = replace(reader.rotation(prefix), q_scales=q_scales)
        mixer = reader.self_attention(prefix, reader.attention(config.sliding_window), rotation)
        return reader.layer(name, mixer, reader.dense(f"{name}.mlp", config.intermediate_size))

    return reader.decoder(layer)


FAMILY = Family(
    build,
    model_types={"ministral3"},
    wrappers={"mistral3"},
    settings={"sliding_window"},
    accepts=lambda config: "llama_4_scaling_beta" in config.rope_parameters,
)
