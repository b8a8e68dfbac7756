"""Gemma 4: Gemma 3 with larger heads in its full layers, and a few more parts that vary by size.

The small ones have an embedding for each layer, and their last layers read earlier layers' keys and
values. The large ones use their keys as values too, and one has experts beside its dense blocks.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from tokenspool.worker.kernels.layers import GELU, Rotation, Routing, Weight
from tokenspool.worker.kernels.quantised import Format, dequantised
from tokenspool.worker.models.blocks import ExpertsBeside, LayerEmbedding, SelfAttention
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.families.gemma3 import NORMS, embedding_scale
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.files.checkpoint import window_of
from tokenspool.worker.models.linear import Linear
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config, embeddings = reader.config, cache(lambda: _LayerEmbeddings(reader))

    def layer(index: int, name: str) -> Layer:
        reader.shape_heads_as(config.per_layer_config[index])
        mixer = _attention(reader, index, f"{name}.self_attn")
        widened = config.use_double_wide_mlp and not mixer.attention.stores
        dense = reader.dense(f"{name}.mlp", config.intermediate_size * (1 + widened), gate=GELU)
        first, second, *of_outputs = (reader.norm_weight(f"{name}.{n}_layernorm") for n in NORMS)
        has_experts = getattr(config, "enable_moe_block", False)
        has_embedding = getattr(config, "hidden_size_per_layer_input", 0)
        # A checkpoint may leave this out, and then it is 1.
        scale = reader.tensor(key, 1) if reader.has(key := f"{name}.layer_scalar") else None
        return replace(
            Layer(first, mixer, second, dense, of_outputs[0], of_outputs[1]),
            beside=_experts(reader, name) if has_experts else None,
            embedding=embeddings().of_layer(index, name) if has_embedding else None,
            scale=1.0 if scale is None or scale.is_meta else float(scale),
        )

    cap = config.final_logit_softcapping or 0
    decoder = reader.decoder(layer, embedding_scale(reader, reader.hidden), 1 / cap if cap else 1)
    decoder.logit_cap, decoder.image_token = cap, config.pad_token_id or 0
    return decoder


def _attention(reader: Reader, index: int, prefix: str) -> SelfAttention:
    config, size, biased = reader.config, reader.head_size, reader.config.attention_bias
    stores = index < config.num_hidden_layers - config.num_kv_shared_layers
    attention = replace(reader.attention(window_of(config, index), scale=1), stores=stores)
    table = reader.rope_table(config.layer_types[index])
    q_norm = k_norm = reader.norm_weight(f"{prefix}.q_norm", size)
    q, kv = reader.heads * size, reader.kv_heads * size

    def projection(**outputs: int) -> Linear:
        return reader.linear(prefix, reader.hidden, biased, **outputs)

    if stores:
        k_norm, keys = reader.norm_weight(f"{prefix}.k_norm", size), projection(k_proj=kv)
        values = keys if config.attention_k_eq_v and not attention.window else projection(v_proj=kv)
        qkv = reader.qkv(Linear.joining([projection(q_proj=q), keys, values]))
    else:
        qkv = reader.packed_heads(projection(q_proj=q), (reader.heads, size))
        for unused in "k_proj", "v_proj", "k_norm":  # Some checkpoints have them all the same.
            reader.ignore(f"{prefix}.{unused}.")
    rotation = Rotation(table, q_norm, k_norm, config.rms_norm_eps, v_normed=True)
    output = reader.block_output(reader.linear(prefix, q, biased, o_proj=reader.hidden))
    return SelfAttention(qkv, rotation, attention, output, sees_whole_images=bool(attention.window))


def _experts(reader: Reader, name: str) -> ExpertsBeside:
    config, count = reader.config, reader.config.num_experts
    router = reader.linear(f"{name}.router", reader.hidden, proj=count)
    stacks = reader.stacks(f"{name}.experts", count, config.moe_intermediate_size)
    experts = reader.experts(router, Routing(count, config.top_k_experts), *stacks, GELU)
    router_norm = reader.floats(f"{name}.router.scale", reader.hidden) * reader.hidden**-0.5
    norms = (
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_2",
        "post_feedforward_layernorm_1",
    )
    return ExpertsBeside(
        replace(experts, scales=reader.floats(f"{name}.router.per_expert_scale", count)),
        router_norm.to(reader.kernels.activations),
        *(reader.norm_weight(f"{name}.{each}") for each in norms),
    )


class _LayerEmbeddings:
    """The checkpoint has those of all layers side by side. Here each layer gets its own columns."""

    def __init__(self, reader: Reader) -> None:
        config, self._reader = reader.config, reader
        self._width = width = config.hidden_size_per_layer_input
        every = config.num_hidden_layers * width
        rows = config.vocab_size_per_layer_input
        table = reader.matrix("model.embed_tokens_per_layer.weight", rows, every)
        self._tables = dequantised(table).split(width, 1)
        self._projections = reader.linear("model", reader.hidden, per_layer_model_projection=every)
        self._norm = reader.norm_weight("model.per_layer_projection_norm", width)

    def of_layer(self, index: int, name: str) -> LayerEmbedding:
        reader, width, hidden = self._reader, self._width, self._reader.hidden

        def packed(linear: Linear, scale: float = 1) -> Weight:
            return replace(reader.pack(reader.in_integers(linear, reader.quantize)), scale=scale)

        rows = Linear.of("", self._tables[index].contiguous())
        rows = reader.in_integers(rows, reader.quantize and Format.INT8)
        table = replace(
            reader.kernels.pack(rows.matrix, None), scale=embedding_scale(reader, width)
        )
        projection = self._projections.select(index * width + torch.arange(width))
        return LayerEmbedding(
            table,
            packed(projection, hidden**-0.5),
            self._norm,
            packed(reader.linear(name, hidden, per_layer_input_gate=width)),
            # transformers divides the sum of the two embeddings by this root.
            packed(reader.linear(name, width, per_layer_projection=hidden), 2**-0.5),
            reader.norm_weight(f"{name}.post_per_layer_input_norm"),
        )


def _accepts(config: Any) -> bool:
    varying = set(config.per_layer_attributes or ())
    own_vocabulary = getattr(config, "vocab_size_per_layer_input", config.vocab_size)
    has_embedding = getattr(config, "hidden_size_per_layer_input", 0)
    return (
        varying <= {"head_dim", "num_key_value_heads"}
        and config.num_kv_shared_layers < config.num_hidden_layers
        and (not has_embedding or own_vocabulary >= config.vocab_size)
    )


FAMILY = Family(
    build,
    model_types={"gemma4_text", "gemma4_unified_text"},
    wrappers={"gemma4", "gemma4_unified"},
    settings={
        *("attention_bias", "sliding_window", "partial_rotary_factor", "final_logit_softcapping"),
        *("attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"),
        *("vocab_size_per_layer_input", "hidden_size_per_layer_input"),
        *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
        "use_bidirectional_attention",  # For images. "all" makes it no causal model.
    },
    fixed={"hidden_activation": "gelu_pytorch_tanh"},
    accepts=_accepts,
)
