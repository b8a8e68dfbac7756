"""Qwen3.5, dense or with experts. Most layers are recurrent, and the rest have gated attention."""

import math
from dataclasses import replace

import torch
from torch.nn import functional

from tokenspool.worker.kernels.layers import TAPS, Recurrence, Routing
from tokenspool.worker.kernels.quantised import can_join, dequantised
from tokenspool.worker.models.blocks import DeltaNet, Experts, SelfAttention
from tokenspool.worker.models.decoder import Decoder, Layer
from tokenspool.worker.models.family import Family
from tokenspool.worker.models.linear import Linear
from tokenspool.worker.models.reader import Reader


def build(reader: Reader) -> Decoder:
    config, reader.zero_centred_norms = reader.config, True

    def layer(index: int, name: str) -> Layer:
        mixer = (
            _delta_net(reader, f"{name}.linear_attn")
            if config.layer_types[index] == "linear_attention"
            else _gated_attention(reader, f"{name}.self_attn")
        )
        if config.model_type == "qwen3_5_moe_text":
            return reader.layer(name, mixer, _experts(reader, f"{name}.mlp"))
        return reader.layer(name, mixer, reader.dense(f"{name}.mlp", config.intermediate_size))

    return reader.decoder(layer)


def _delta_net(reader: Reader, prefix: str) -> DeltaNet:
    config, own = reader.config, reader.ranks.heads(reader.config.linear_num_value_heads)
    keys = config.linear_num_key_heads, config.linear_key_head_dim
    values = heads, value_size = config.linear_num_value_heads, config.linear_value_head_dim
    convolved, taps = 2 * math.prod(keys) + math.prod(values), config.linear_conv_kernel_dim
    convolution = reader.floats(f"{prefix}.conv1d.weight", convolved, 1, taps)[:, 0]
    convolution = dequantised(
        reader.own_heads(Linear.of("", convolution), keys, keys, values).matrix
    )
    own_keys = reader.ranks.heads(keys[0], copied=True)
    recurrence = Recurrence(
        *(own_keys.stop - own_keys.start, own.stop - own.start, keys[1], value_size),
        eps=config.rms_norm_eps,
        taps=functional.pad(convolution, [TAPS - taps, 0]).T.contiguous(),
        rates=reader.floats(f"{prefix}.A_log", heads).double().exp().float()[own].clone(),
        offsets=reader.floats(f"{prefix}.dt_bias", heads)[own].clone(),
        norm_weight=reader.floats(f"{prefix}.norm.weight", value_size),
    )

    def projection(name: str, outputs: int) -> Linear:
        return reader.linear(prefix, reader.hidden, False, **{f"in_proj_{name}": outputs})

    large = [projection("qkv", convolved), projection("z", math.prod(values))]
    small = [projection(name, heads) for name in "ba"]
    of_large, of_small = (keys, keys, values, values), [(heads, 1)] * 2
    # Quantised checkpoints mostly leave the small ones plain, and so do we.
    if can_join([each.matrix for each in large + small]) and not reader.quantize:
        inputs = [reader.packed_heads(Linear.joining(large + small), *of_large, *of_small)]
    else:
        plain = reader.pack(reader.own_heads(Linear.joining(small), *of_small))
        inputs = [reader.packed_heads(Linear.joining(large), *of_large), plain]
    output = reader.block_output(reader.linear(prefix, heads * value_size, out_proj=reader.hidden))
    return DeltaNet(inputs, recurrence, output)


def _gated_attention(reader: Reader, prefix: str) -> SelfAttention:
    attention, size = reader.attention(), reader.head_size
    q, kv = reader.heads * size, reader.config.num_key_value_heads * size
    both = reader.linear(prefix, reader.hidden, q_proj=2 * q)
    # Each head's queries are followed by its gates.
    of_queries, of_gates = torch.arange(2 * q).view(-1, 2, size).transpose(0, 1).flatten(1)
    keys_and_values = reader.linear(prefix, reader.hidden, k_proj=kv, v_proj=kv)
    qkv = reader.qkv(Linear.joining([both.select(of_queries), keys_and_values]))
    gates = reader.packed_heads(both.select(of_gates), (reader.heads, size))
    output = reader.block_output(reader.linear(prefix, q, o_proj=reader.hidden))
    return SelfAttention(qkv, reader.rotation(prefix, True), attention, output, gates)


def _experts(reader: Reader, prefix: str) -> Experts:
    config = reader.config
    routing = Routing(config.num_experts, config.num_experts_per_tok)
    experts = reader.mixture(prefix, routing, config.moe_intermediate_size)
    shared = reader.dense(f"{prefix}.shared_expert", config.shared_expert_intermediate_size)
    gate = reader.pack(reader.linear(prefix, reader.hidden, shared_expert_gate=1))
    return replace(experts, shared=replace(shared, gate=gate))


FAMILY = Family(
    build,
    model_types={"qwen3_5_text", "qwen3_5_moe_text"},
    wrappers={"qwen3_5", "qwen3_5_moe"},
    settings={
        *("linear_num_key_heads", "linear_key_head_dim", "linear_conv_kernel_dim"),
        *("linear_num_value_heads", "linear_value_head_dim", "partial_rotary_factor"),
        *("num_experts", "num_experts_per_tok"),
        *("moe_intermediate_size", "shared_expert_intermediate_size"),
    },
    layer_types={"linear_attention", "full_attention"},
    accepts=lambda config: (
        config.linear_conv_kernel_dim <= TAPS and "full_attention" in config.layer_types
    ),
)
