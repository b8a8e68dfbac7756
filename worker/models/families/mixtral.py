"""Mixtral: Mistral with a mixture of experts."""

from tokenspool.worker.kernels.layers import Routing
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config = reader.config
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)

    def layer(index: int, name: str) -> Layer:
        prefix = f"{name}.self_attn"
        attention = reader.attention(config.sliding_window)
        mixer = reader.self_attention(prefix, attention, reader.rotation(prefix))
        # Published checkpoints have the longer name.
        moe = f"{name}.mlp" if reader.has(f"{name}.mlp.gate.weight") else f"{name}.block_sparse_moe"
        experts = reader.mixture(moe, routing, config.intermediate_size, names=("w1", "w3", "w2"))
        return reader.layer(name, mixer, experts)

    return reader.decoder(layer)


FAMILY = Family(
    build,
    model_types={"mixtral"},
    settings={"sliding_window", "num_local_experts", "num_experts_per_tok"},
)
