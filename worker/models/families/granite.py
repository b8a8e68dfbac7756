"""Granite: Llama with four multipliers. Also with experts, and Granite 4 where it only attends."""

from tokenspool.worker.kernels.layers import SILU, Routing
from tokenspool.worker.models.blocks import Dense, Experts, FeedForward
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.linear import Linear
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config, kind, hidden = reader.config, reader.config.model_type, reader.hidden
    reader.residual_scale = float(config.residual_multiplier)
    positioned = kind != "granitemoehybrid" or config.position_embedding_type == "rope"

    def shared(prefix: str) -> Dense:
        inner = config.shared_intermediate_size
        gate_up = reader.packed(reader.linear(prefix, hidden, input_linear=2 * inner), SILU)
        down = reader.block_output(reader.linear(prefix, inner, output_linear=hidden))
        return Dense(gate_up, down)

    def experts(prefix: str) -> Experts:
        count, inner = config.num_local_experts, config.intermediate_size

        def read(stored: str, name: str, *shape: int) -> Linear:
            """transformers renames these as it loads them, and adapters go by its names."""
            return Linear.of(f"{prefix}.{name}", reader.matrix(f"{prefix}.{stored}.weight", *shape))

        router = read("router.layer", "router", count, hidden)
        gate_up = read("input_linear", "experts.gate_up_proj", count, 2 * inner, hidden)
        down = read("output_linear", "experts.down_proj", count, hidden, inner)
        return reader.experts(router, Routing(count, config.num_experts_per_tok), gate_up, down)

    def feed_forward(name: str) -> FeedForward:
        if kind == "granite":
            return reader.dense(f"{name}.mlp", config.intermediate_size, config.mlp_bias)
        if kind == "granitemoe":
            return experts(f"{name}.block_sparse_moe")
        return shared(f"{name}.shared_mlp")

    def layer(index: int, name: str) -> Layer:
        prefix, attention = f"{name}.self_attn", reader.attention(scale=config.attention_multiplier)
        rotation = reader.rotation(prefix) if positioned else None
        mixer = reader.self_attention(prefix, attention, rotation, config.attention_bias)
        return reader.layer(name, mixer, feed_forward(name))

    return reader.decoder(layer, config.embedding_multiplier, 1 / config.logits_scaling)


FAMILY = Family(
    build,
    model_types={"granite", "granitemoe", "granitemoehybrid"},
    settings={
        *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
        *("attention_bias", "mlp_bias", "position_embedding_type"),
        *("num_local_experts", "num_experts_per_tok", "shared_intermediate_size"),
        # These shape Mamba layers, and a model that has any is not ours.
        *("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv"),
        *("mamba_expand", "mamba_chunk_size", "mamba_conv_bias", "mamba_proj_bias"),
        "time_step_limit",
    },
    layer_types={"full_attention"},
    accepts=lambda config: config.model_type != "granitemoehybrid" or not config.num_local_experts,
)
