"""The shapes of models that are timed with random weights.

    python -m benchmarks.shapes qwen3-0.6b FOLDER [QUANTISED]

writes one as a bf16 checkpoint, with SmolLM2's tokenizer, and perhaps again with 4-bit weights.
"""

import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

FIELDS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
    "tie_word_embeddings",
)
SHAPES = {
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True),
    "llama-3.1-8b": ("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "tiny": ("qwen3", 128, 128, 2, 4, 2, 32, 512, True),
    "tiny-moe": ("qwen3_moe", 128, 128, 2, 4, 2, 32, 512, True),
    # Qwen3-30B-A3B, with 12 of its 48 layers.
    "qwen3-moe-16gb": ("qwen3_moe", 2048, 6144, 12, 32, 4, 128, 151936, False),
    "qwen3-moe-1gb": ("qwen3_moe", 768, 2048, 12, 8, 2, 128, 49152, True),
    "gemma-3-270m": ("gemma3_text", 640, 2048, 18, 4, 1, 256, 262144, True),
}
MORE_FIELDS = {
    "tiny-moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3-moe-16gb": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
    "qwen3-moe-1gb": {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
    | {"norm_topk_prob": True},
    "gemma-3-270m": {"sliding_window": 512},
}


def config_of(shape):
    fields = dict(zip(FIELDS, SHAPES[shape], strict=True)) | MORE_FIELDS.get(shape, {})
    return AutoConfig.for_model(**fields, max_position_embeddings=40_960, eos_token_id=2)


def random_weights(config, device="cpu"):
    """transformers' own model, with the same weights in every process."""
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def made_up_tokenizer(vocabulary):
    """A token for each byte, and then made-up words, so that every id has text."""
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    names += [f"Ġw{id}" for id in range(len(names), vocabulary)]
    tokenizer = Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def layer_weights(config):
    """How many weights of the layers' matrices one token meets."""
    heads, inner = config.num_attention_heads + config.num_key_value_heads, config.intermediate_size
    if hasattr(config, "moe_intermediate_size"):
        inner = config.num_experts_per_tok * config.moe_intermediate_size
    per_input = 2 * heads * config.head_dim + 3 * inner
    return config.num_hidden_layers * config.hidden_size * per_input


if __name__ == "__main__":
    from support.checkpoints import SMOL
    from support.quantising import INT4, compressed_tensors, quantise

    shape, folder, *quantised = sys.argv[1:]
    random_weights(config_of(shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    for each in quantised:
        quantise(Path(folder), Path(each), compressed_tensors(**INT4, group_size=128))
