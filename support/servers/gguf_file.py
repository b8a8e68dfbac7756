"""A Llama checkpoint with SmolLM2's tokenizer, as a GGUF file for llama.cpp."""

import json

import gguf
import numpy as np

from support import oracle


def write_gguf(model, path, kind="F32"):
    """`kind` is one of GGUF's types for the matrices, such as BF16."""
    network = oracle.network(model)
    config, tokenizer = network.config, oracle.tokenizer(model)
    file = gguf.GGUFWriter(path, "llama")
    for key, value in {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
    }.items():
        file.add_uint32(f"llama.{key}", value)
    file.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    file.add_float32("llama.rope.freq_base", config.rope_parameters["rope_theta"])
    _add_tokenizer(file, tokenizer)

    # llama.cpp's RoPE pairs each even element of a head with the next, and transformers' pairs the
    # two halves. So the rows that make queries and keys are interleaved.
    interleaved = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in network.named_parameters():
        values = parameter.detach().numpy()
        if ".q_proj." in name or ".k_proj." in name:
            heads = values.reshape(-1, config.head_dim, config.hidden_size)
            values = heads[:, interleaved].reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        own_name = names.get_name(name.removesuffix(".weight")) + ".weight"
        file.add_tensor(own_name, gguf.quantize(values, stored), raw_dtype=stored)
    for write in file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file:
        write()
    file.close()
    return path


def _add_tokenizer(file, tokenizer):
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    ids, control = described["model"]["vocab"], {each["id"] for each in described["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(ids, key=ids.get))
    file.add_token_types([kinds[id in control] for id in range(len(ids))])
    file.add_token_merges([*map(" ".join, described["model"]["merges"])])
    file.add_eos_token_id(tokenizer.eos_token_id)
    file.add_add_bos_token(False)
