"""Llama and its near copies: SmolLM, Mistral, Qwen2, Qwen3 and the text of SmolVLM and Qwen3-VL."""

from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.files.checkpoint import window_of
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config, kind = reader.config, reader.config.model_type
    # transformers ignores a setting that is left in the configuration of a model that lacks it.
    windowed = kind not in ("llama", "qwen3_vl_text")
    biased = kind not in ("mistral", "qwen2") and config.attention_bias
    mlp_biased = kind == "llama" and config.mlp_bias

    def layer(index: int, name: str) -> Layer:
        prefix = f"{name}.self_attn"
        attention = reader.attention(window_of(config, index) if windowed else None)
        rotation = reader.rotation(prefix, normed=kind.startswith("qwen3"))
        mixer = reader.self_attention(
            prefix, attention, rotation, biased or kind == "qwen2", biased
        )
        dense = reader.dense(f"{name}.mlp", config.intermediate_size, mlp_biased)
        return reader.layer(name, mixer, dense)

    return reader.decoder(layer)


FAMILY = Family(
    build,
    model_types={"llama", "mistral", "qwen2", "qwen3", "qwen3_vl_text"},
    wrappers={"mistral3", "qwen3_vl", "idefics3", "smolvlm"},
    settings={
        *("attention_bias", "mlp_bias"),
        *("sliding_window", "use_sliding_window", "max_window_layers"),
    },
)
