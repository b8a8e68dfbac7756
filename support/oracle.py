"""What transformers says, for tests to compare against."""

import functools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@functools.cache
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@functools.lru_cache(maxsize=3)
def network(model, dtype="float32"):
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")


def logits(model, ids, dtype="float32"):
    """Row i predicts token i + 1."""
    return _logits(model, tuple(ids), dtype).clone()


@functools.lru_cache(maxsize=80)  # Every engine is asked the same, before and after a takeover.
@torch.inference_mode()
def _logits(model, ids, dtype):
    return network(model, dtype)(torch.tensor([ids]), use_cache=False).logits[0].float()


def logprobs(model, ids, dtype="float32"):
    """Of each token but the first."""
    table = logits(model, ids, dtype).log_softmax(-1)
    return table[range(len(ids) - 1), ids[1:]].tolist()


def generate(model, ids, tokens, **settings):
    output = network(model).generate(
        torch.tensor([ids]), max_new_tokens=tokens, do_sample=False, pad_token_id=0, **settings
    )
    return output[0, len(ids) :].tolist()
