"""Where a token has to be drawn a second time, it is still as likely as transformers says."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from support import oracle
from support.checkpoints import SMOL
from support.plain import result, submit
from support.servers.real import HAS_VLLM, LlamaServer, VllmServer
from support.stack import Stack

PROMPT = [504, 2644]
WORDS, DIGITS = [1195, 6134, 9690], [33, 34, 35]
PARTS_OF_CHARACTERS = [15107, 18811, 40303]


@pytest.fixture(scope="module", params=["llama.cpp", *["vllm"] * HAS_VLLM])
def stack(request, tmp_path_factory, tiny_folder, tiny_gguf):
    folder = tmp_path_factory.mktemp("stack")
    if request.param == "vllm":
        model, server = SMOL, VllmServer(folder, SMOL, slots=32)
    else:
        model, server = tiny_folder, LlamaServer(folder, tiny_gguf)
    with server, Stack(folder, model, **server.settings) as stack:
        stack.folder = model
        yield stack


def first_tokens(stack, logits, **fields):
    """Of 240 jobs, each biased so that these tokens have these logits, far above all others."""
    own = oracle.logits(stack.folder, PROMPT)[-1]
    bias = {str(token): 60 + logit - float(own[token]) for token, logit in logits.items()}
    job = {"prompt_token_ids": PROMPT, "max_tokens": 2, "logit_bias": bias, **fields}
    job["include"] = ["token_ids"]
    ids = [submit(stack.redis, stack.model, job | {"seed": seed}) for seed in range(240)]
    return Counter(result(stack.redis, id)["token_ids"][0] for id in ids)


def assert_drawn_from(counts, logits):
    assert counts.keys() == logits.keys()
    expected = torch.tensor([*logits.values()], dtype=torch.float64).softmax(0) * counts.total()
    assert chisquare([counts[token] for token in logits], expected).pvalue > 1e-3


def test_a_token_that_replaces_a_forbidden_one_follows_the_masked_distribution(stack):
    allowed = dict(zip(WORDS, [0, 1, 2], strict=True))
    counts = first_tokens(stack, allowed | dict.fromkeys(DIGITS, 2), regex="[a-zA-Z ]+")
    assert_drawn_from(counts, allowed)


@pytest.mark.parametrize("top_k", [0, 4])
def test_tokens_that_end_inside_a_character_are_as_likely_as_any(stack, top_k):
    """llama.cpp streams no such token, so we have to draw it again."""
    logits = dict(zip([*PARTS_OF_CHARACTERS, *WORDS], [0, 0.5, 1, 0, 0.5, 1], strict=True))
    likeliest = {token: logit for token, logit in logits.items() if logit or not top_k}
    assert_drawn_from(first_tokens(stack, logits, top_k=top_k), likeliest)
