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
QWEN_VL = {"head_dim": 8, "rope_parameters": MULTIMODAL_ROPE}

# Multimodal models, by `model_type`: their text model's settings, and their vision model's.
WRAPPERS = {
    "gemma3": (GEMMA, SIGLIP),
    "mistral3": ({"model_type": "mistral", "head_dim": 24}, SIGLIP | {"head_dim": 8}),
    "qwen3_vl": (QWEN_VL, QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen3_vl_moe": (QWEN_VL | QWEN_EXPERTS, QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen3_5": (QWEN3_5, QWEN_VISION),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], QWEN_VISION),
}


def random_wrapper(model_type, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, vision = WRAPPERS[model_type]
    parts = copy.deepcopy({"text_config": SMALL | text | changes, "vision_config": vision})
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **parts)
    return with_random_norm_weights(AutoModelForImageTextToText.from_config(config))
