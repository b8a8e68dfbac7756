"""Qwen3 with a mixture of experts, alone or as the text of Qwen3-VL."""

from tokenspool.worker.kernels.layers import Routing
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config, visual = reader.config, reader.config.model_type == "qwen3_vl_moe_text"
    normalised = visual or config.norm_topk_prob
    routing = Routing(config.num_experts, config.num_experts_per_tok, normalised)

    def layer(index: int, name: str) -> Layer:
        prefix, mlp = f"{name}.self_attn", f"{name}.mlp"
        attention, rotation = reader.attention(config.sliding_window), reader.rotation(prefix, True)
        mixer = reader.self_attention(prefix, attention, rotation, config.attention_bias)
        turn = (index + 1) % config.decoder_sparse_step == 0
        if routing.experts and turn and index not in config.mlp_only_layers:
            experts = reader.mixture(mlp, routing, config.moe_intermediate_size, either_way=visual)
            return reader.layer(name, mixer, experts)
        return reader.layer(name, mixer, reader.dense(mlp, config.intermediate_size))

    return reader.decoder(layer)


FAMILY = Family(
    build,
    model_types={"qwen3_moe", "qwen3_vl_moe_text"},
    wrappers={"qwen3_vl_moe"},
    settings={
        *("attention_bias", "sliding_window", "use_sliding_window"),
        *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
        *("decoder_sparse_step", "mlp_only_layers"),
    },
)
