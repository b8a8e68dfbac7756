"""Read a Llama-family checkpoint into the fused decoder."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.interface import Attention, Kernels, Rotation, Weight
from tokenspool.worker.models.checkpoint import LAYER_KINDS, context_of, window_of
from tokenspool.worker.models.decoder import Decoder, Layer

# A tensor by its name in the checkpoint and its expected shape; None if there is none.
Read = Callable[[str, tuple[int, ...]], Tensor | None]

FAMILY = ("llama", "mistral", "qwen2", "qwen3")

# Every setting that transformers declares for these models. It ignores any other in config.json.
USED_SETTINGS = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "rope_parameters", "rms_norm_eps", "tie_word_embeddings"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
    *("dtype", "eos_token_id"),
}
HARMLESS_SETTINGS = {
    *("initializer_range", "attention_dropout", "pretraining_tp"),  # For training.
    *("use_cache", "output_hidden_states", "return_dict", "chunk_size_feed_forward"),
    *("architectures", "transformers_version", "id2label", "label2id", "problem_type"),
    *("bos_token_id", "pad_token_id"),
}


def is_llama_family(config: Any) -> bool:
    """Whether the fused decoder does all that the configuration asks. If not, transformers will.

    Remote code may reuse a family's name for another architecture, so it is never fused.
    """
    if config.model_type not in FAMILY or getattr(config, "auto_map", None):
        return False
    known = USED_SETTINGS | HARMLESS_SETTINGS
    unknown = [each for each in dataclasses.fields(config) if each.name not in known]
    rope = config.rope_parameters
    return (
        all(getattr(config, each.name) == each.default for each in unknown)
        and config.hidden_act == "silu"
        and rope.get("rope_type") in ("default", *ROPE_INIT_FUNCTIONS)
        and rope.get("partial_rotary_factor", 1) == 1
        and set(getattr(config, "layer_types", None) or ()) <= LAYER_KINDS
        and getattr(config, "is_causal", True)
    )


def build_decoder(config: Any, read: Read, kernels: Kernels, context: int | None = None) -> Decoder:
    hidden, inner = config.hidden_size, config.intermediate_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    size = getattr(config, "head_dim", None) or hidden // heads
    context = context_of(config, context)
    table = _rope_table(config, size, context).to(kernels.device)

    def need(name: str, *shape: int) -> Tensor:
        if (tensor := read(name, shape)) is None:
            raise SetupError(f"the checkpoint has no tensor named {name}")
        return tensor

    def gain(name: str, width: int) -> Tensor:
        return need(f"{name}.weight", width).to(kernels.device, kernels.activations, copy=True)

    def merged(prefix: str, inputs: int, **outputs: int) -> tuple[Tensor, Tensor | None]:
        """Several projections of one input as a single matrix, with their biases if any."""
        matrix = torch.cat([need(f"{prefix}.{n}.weight", o, inputs) for n, o in outputs.items()])
        biased = _has_bias(config, next(iter(outputs)))
        # transformers starts a bias at zero, and leaves it so if the checkpoint has none.
        if not biased or all(read(f"{prefix}.{n}.bias", (o,)) is None for n, o in outputs.items()):
            return matrix, None
        return matrix, torch.cat([need(f"{prefix}.{n}.bias", o) for n, o in outputs.items()])

    def layer(index: int) -> Layer:
        name = f"model.layers.{index}"
        attn, mlp, q, kv = f"{name}.self_attn", f"{name}.mlp", heads * size, kv_heads * size
        rotation = Rotation(table)
        if config.model_type == "qwen3":
            gains = gain(f"{attn}.q_norm", size), gain(f"{attn}.k_norm", size)
            rotation = Rotation(table, *gains, config.rms_norm_eps)
        # transformers' Llama ignores a sliding_window left in its configuration.
        window = 0 if config.model_type == "llama" else window_of(config, index)
        return Layer(
            attention_gain=gain(f"{name}.input_layernorm", hidden),
            qkv=kernels.pack(*merged(attn, hidden, q_proj=q, k_proj=kv, v_proj=kv)),
            rotation=rotation,
            attention=Attention(heads, kv_heads, size, size**-0.5, window),
            output=kernels.pack(*merged(attn, q, o_proj=hidden)),
            mlp_gain=gain(f"{name}.post_attention_layernorm", hidden),
            gate_up=kernels.pack_gated(*merged(mlp, hidden, gate_proj=inner, up_proj=inner)),
            down=kernels.pack(*merged(mlp, inner, down_proj=hidden)),
        )

    def embedding_and_head() -> tuple[Weight, Weight]:
        """As in transformers, the two are tied only if the checkpoint does not tell them apart."""
        names, shape = ("model.embed_tokens.weight", "lm_head.weight"), (config.vocab_size, hidden)
        if config.tie_word_embeddings:
            found = [each for name in names if (each := read(name, shape)) is not None]
            if found and (len(found) == 1 or found[0].equal(found[1])):
                shared = kernels.pack(found[0], None)
                return shared, shared
        first, second = (kernels.pack(need(name, *shape), None) for name in names)
        return first, second

    embedding, head = embedding_and_head()
    layers = [layer(index) for index in range(config.num_hidden_layers)]
    final_gain = gain("model.norm", hidden)
    return Decoder(kernels, embedding, layers, final_gain, head, config.rms_norm_eps, context)


def _has_bias(config: Any, projection: str) -> bool:
    if config.model_type == "qwen2":
        return projection == "q_proj"
    if projection in ("q_proj", "o_proj"):
        return config.model_type != "mistral" and bool(config.attention_bias)
    return config.model_type == "llama" and bool(config.mlp_bias)


def _rope_table(config: Any, head_size: int, context: int) -> Tensor:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    # The angles are rounded to float32, as in training. Their sines are taken in float64, so that
    # the table's bits do not depend on how torch splits the work between threads.
    angles = (torch.arange(context, dtype=torch.float32)[:, None] * frequencies).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).float()
