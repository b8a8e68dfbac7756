import gc

import pytest
import torch

from support.adapters import adapt
from support.checkpoints import random_model
from support.drafts import informed, key_of
from support.driving import loaded_engine, result_of
from support.families import FAMILIES
from support.seeing import picture, seeing_model, user
from tests.cuda.device.models import decoder_in, write_model
from tests.cuda.requests import decoder_of, mixed_requests, outcomes
from tokenspool.worker.engine.interface import Request, Sampling
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import checked, load_model

VOCABULARY = 128
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def peer():
    return random_model("qwen3", vocab_size=VOCABULARY, **SHAPE)


def test_exact_jobs_keep_their_bits_alone_and_in_padded_overlapped_batches(kernels_for, half, peer):
    model = decoder_of(peer, kernels_for(half, exact=True))
    requests = [
        Request(
            [5, 9, 2, 7, 1][:length], 3, sampling=Sampling(1.0, seed=length), top=1, score_from=1
        )
        for length in (5, 2, 3)
    ]
    together = outcomes(EngineCore(model, Limits(4, 64, 64, 8), True, buckets=[4]), requests)
    alone = outcomes(EngineCore(model, Limits(1, 2, 2, 8), False, buckets=[]), requests[:1])
    assert together[:1] == alone

    tokens, _, scores, _ = alone[0]
    logprobs = peer(torch.tensor([tokens])).logits[0, 4:-1].log_softmax(1)
    expected = logprobs[range(3), tokens[5:]].tolist()
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=0.1)


def test_drafts_change_no_bit_of_exact_jobs_with_penalties_or_masks(kernels_for, half, peer):
    def requests():
        return [each._replace(prompt=[5], max_tokens=5) for each in mixed_requests(VOCABULARY)[4:6]]

    model, limits = decoder_of(peer, kernels_for(half, exact=True)), Limits(2, 8, 8, 2)
    expected = outcomes(EngineCore(model, limits, buckets=[8]), requests())
    outputs = {key_of(each): said[0] for each, said in zip(requests(), expected, strict=True)}
    engine = EngineCore(model, limits, True, buckets=[8])
    engine.speculator = informed(outputs, 0.8, VOCABULARY)
    assert outcomes(engine, requests()) == expected
    assert 0 < engine.accepted_tokens < engine.drafted_tokens


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "qwen3_5_moe_text", "ministral3"])
def test_each_kind_of_layer_matches_transformers(kernels_for, family):
    """Qwen3-MoE, Mixtral, Gemma 3 and Granite have no kernel that these do not."""
    smaller = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    smaller |= {"sliding_window": 3, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    peer = random_model(family, vocab_size=VOCABULARY, **FAMILIES[family] | smaller)
    model = decoder_of(peer, kernels_for(exact=True))
    request = Request([5, 9, 2, 7, 1], max_tokens=2, top=0, score_from=1)
    engine = EngineCore(model, Limits(1, 8, 8, 1, states=2), buckets=[])
    ((tokens, of_prompt, sampled, _),) = outcomes(engine, [request])

    expected = peer(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)[range(6), tokens[1:]]
    ours = [each.logprob for each in of_prompt + sampled]
    assert ours == pytest.approx(expected.tolist(), abs=1e-4)


def test_rows_with_different_adapters_match_peft_and_keep_their_bits(kernels_for, tmp_path):
    base = write_model("gpt_oss", tmp_path)
    stacked = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    settings = {
        "wide": {"r": 19, "target_modules": ["k_proj", "o_proj", "embed_tokens", "lm_head"]},
        "experts": {"r": 2, "target_modules": ["q_proj"], **stacked},
    }
    peers = [adapt(tmp_path / "plain", tmp_path / name, **own) for name, own in settings.items()]
    model = decoder_in(base, kernels_for(exact=True), *(tmp_path / name for name in settings))
    requests, limits = [Request([5, 9, 2], 2, top=0, score_from=1)] * 3, Limits(4, 16, 16, 8)
    *together, plain = outcomes(EngineCore(model, limits, buckets=[]), requests, [1, 2, 0])
    assert outcomes(EngineCore(model, limits, buckets=[]), requests[:1], [2]) == together[1:]
    assert plain not in together
    for peer, (tokens, of_prompt, sampled, _) in zip(peers, together, strict=True):
        table = peer(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
        ours = [each.logprob for each in of_prompt + sampled]
        assert ours == pytest.approx(table[range(4), tokens[1:]].tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_an_image_matches_transformers(device, tmp_path, name):
    """Gemma's tokens of an image see each other, and Qwen's have a row and a column."""
    peer, messages = seeing_model(tmp_path, name), [user(picture(1), "So?")]
    engine = loaded_engine(
        tmp_path, device=str(device), backend="triton", eager=True, kv_tokens=256
    )
    result = result_of(engine, messages=messages, max_tokens=2, temperature=0, logprobs=True)
    assert result.logprobs == pytest.approx(peer.greedy(messages, 2)[2], abs=2e-4)


def test_a_transformers_class_with_windows_and_soft_caps_keeps_its_logprobs(device, tmp_path):
    caps = {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}
    peer = random_model("gemma2", vocab_size=VOCABULARY, **SHAPE, **caps)
    peer.save_pretrained(tmp_path)
    peer.set_attn_implementation("eager")  # The others ignore the cap.
    model = load_model(
        open_checkpoint(str(tmp_path)), KernelOptions(str(device), "float32", "triton")
    )
    request = Request([5, 9, 2, 7, 1, 8], max_tokens=2, top=0, score_from=1)
    ((tokens, of_prompt, sampled, _),) = outcomes(EngineCore(model, Limits(1, 8, 8, 1)), [request])

    expected = peer(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)[range(7), tokens[1:]]
    assert [each.logprob for each in of_prompt + sampled] == pytest.approx(
        expected.tolist(), abs=1e-4
    )


@needs_gpu
def test_graphs_give_the_eager_bits_and_no_launch_waits_for_the_gpu(kernels_for, dtype, peer):
    model = checked(decoder_of(peer, kernels_for(dtype, exact=True)), exact=True)
    limits = Limits(max_jobs=16, step_tokens=64, logit_rows=16, pages=14)
    eager = outcomes(EngineCore(model, limits, False, buckets=[]), mixed_requests(VOCABULARY))
    engine = EngineCore(model, limits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert outcomes(engine, mixed_requests(VOCABULARY)) == eager
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_the_engine_fills_its_share_of_the_gpu_and_no_more(kernels_for, half, peer):
    model = decoder_of(peer, kernels_for(half))
    gc.collect()
    share = 2.5 * 2**30
    fraction = share / torch.cuda.mem_get_info()[1]
    engine = EngineCore(model, choose_limits(model, max_jobs=2048, memory_fraction=fraction))
    assert all(fault is None for *_, fault in outcomes(engine, mixed_requests(VOCABULARY)))
    assert share / 2 < torch.cuda.memory_reserved() <= share
