"""A small model of each native family, with values that a slip in any setting would show."""

import copy

from support.checkpoints import SMALL, with_random_norm_weights


def rope(kind="default", **more):
    return {"rope_type": kind, "rope_theta": 5_000.0, **more}


SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {"factor": 32.0, "original_max_position_embeddings": 64}
MULTIMODAL_ROPE = rope(mrope_section=[2, 1, 1], mrope_interleaved=True)

EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
GEMMA = {
    "head_dim": 24,
    "sliding_window": 21,
    "query_pre_attn_scalar": 20,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "rope_parameters": {SLIDING: rope(), FULL: rope("linear", factor=8.0, rope_theta=1e5)},
}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "sliding_window": 21,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "final_logit_softcapping": 5.0,
    "initializer_range": 0.1,
}
# As its small models are: an embedding for each layer, and layers that have no keys of their own.
GEMMA4_SMALL = GEMMA4 | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 49184}
GEMMA4_EXPERTS = {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
GEMMA4_EXPERTS |= {"enable_moe_block": True, "attention_k_eq_v": True}
QWEN3_5 = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
    "rope_parameters": MULTIMODAL_ROPE | {"partial_rotary_factor": 0.25},
}

# By `model_type`.
FAMILIES = {
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 24, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mixtral": EXPERTS | {"sliding_window": 19},
    "gemma3_text": GEMMA,
    "gemma4_text": GEMMA4_SMALL | GEMMA4_EXPERTS,
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS,
    "granitemoehybrid": GRANITE
    | {"num_local_experts": 0, "shared_intermediate_size": 88, "layer_types": ["attention"] * 2}
    | {"position_embedding_type": "rope", "mamba_n_heads": 4},
    "gpt_oss": EXPERTS
    | {"head_dim": 24, "sliding_window": 17, "swiglu_limit": 1.5}
    | {"rope_parameters": rope("yarn", truncate=False, **YARN)},
    "qwen3_5_text": QWEN3_5 | {"linear_conv_kernel_dim": 3},
    "qwen3_5_moe_text": QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 56},
    "ministral3": {
        "head_dim": 24,
        "rope_parameters": rope("yarn", factor=128.0, llama_4_scaling_beta=0.3)
        | {"original_max_position_embeddings": 16},
    },
}

SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIGLIP |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1}
QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4}
GEMMA4_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
GEMMA4_VISION |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "position_embedding_size": 700,
}
QWEN_VL = {"head_dim": 8, "rope_parameters": MULTIMODAL_ROPE}

# Multimodal models, by `model_type`: their text model's settings, and their vision model's.
WRAPPERS = {
    "gemma3": (GEMMA, SIGLIP),
    "gemma4": (GEMMA4_SMALL, GEMMA4_VISION),
    "gemma4_unified": (GEMMA4, None),
    "idefics3": ({"model_type": "llama"}, SIGLIP),
    "smolvlm": ({"model_type": "llama"}, SIGLIP),
    "mistral3": ({"model_type": "mistral", "head_dim": 24}, SIGLIP | {"head_dim": 8}),
    "qwen3_vl": (QWEN_VL, QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen3_vl_moe": (QWEN_VL | QWEN_EXPERTS, QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen3_5": (QWEN3_5, QWEN_VISION),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], QWEN_VISION),
}


def random_wrapper(model_type, vision=(), outer=(), **changes):
    """`changes` are to its text model, `vision` to its tower, and `outer` to what joins them."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, tower = WRAPPERS[model_type]
    parts = {"text_config": SMALL | text | changes, "vision_config": tower and tower | dict(vision)}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(parts), **dict(outer))
    return with_random_norm_weights(AutoModelForImageTextToText.from_config(config))
