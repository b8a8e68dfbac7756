"""The smallest checkpoints that between them run every kernel, and their oracle."""

import pytest

from support import oracle
from support.checkpoints import random_model
from support.families import FAMILIES, FULL, LINEAR, SLIDING
from support.quantising import write_quantised
from tests.cuda.requests import outcomes
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.families import build_decoder
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.files.lora import LoraFiles
from tokenspool.worker.models.tensors import Tensors

VOCABULARY = 128
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
HYBRID = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
HYBRID |= {"linear_value_head_dim": 16, "num_experts": 2, "num_experts_per_tok": 2, "head_dim": 32}
HYBRID |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
MODELS = {
    "hybrid": ("qwen3_5_moe_text", HYBRID, "ct-int4-zeros"),  # It has every operation.
    "gpt_oss": ("gpt_oss", {"num_local_experts": 2}, "mxfp4"),
    "gemma": ("gemma3_text", {"layer_types": [SLIDING, FULL]}, "ct-fp8-channel"),
}


def write_model(name, parent):
    family, settings, scheme = MODELS[name]
    peer = random_model(family, **FAMILIES[family] | SIZES | settings)
    return write_quantised(parent, scheme, peer)


def decoder_in(folder, kernels, *adapters):
    """With the adapters in these folders in its slots, from 1 on."""
    checkpoint = open_checkpoint(str(folder))
    places = Adapters(checkpoint, kernels, 1 + len(adapters), 32) if adapters else None
    tensors = Tensors(checkpoint.shards, kernels.device)
    model = build_decoder(checkpoint.config, tensors, kernels, adapters=places)
    for slot, each in enumerate(adapters, 1):
        places.table.put(slot, places.pack(LoraFiles(each)))
    return model


def assert_gives_transformers_numbers(model, folder):
    request = Request([5, 9, 2], max_tokens=2, top=1, score_from=1)
    ((tokens, of_prompt, sampled, _),) = outcomes(
        EngineCore(model, Limits(1, 4, 4, 1, 2)), [request]
    )
    plain = folder.parent / "plain"
    assert tokens[3:] == oracle.logits(plain, tokens)[2:4].argmax(1).tolist()
    ours = [each.logprob for each in of_prompt + sampled]
    assert ours == pytest.approx(oracle.logprobs(plain, tokens), abs=1e-4)
