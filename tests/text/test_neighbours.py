"""A job that is costly, or that fails, takes nothing from the jobs beside it."""

import threading

import pytest
import torch

from support.checkpoints import POISON, write_poisoned
from support.driving import assignment, drain, engine_for, result_of, results_of, unpack
from tokenspool.schemas.chunk import fold
from tokenspool.worker.text.constraints.matcher import Matcher
from tokenspool.worker.text.prompts.encoder import PromptEncoder

LOOPS = pytest.mark.parametrize("loop", [(), (True, [8, 64, 384])], ids=["plain", "as on a GPU"])
PREFIX = list(range(100, 260))  # Ten pages.
STORY = "Once upon a time there was a little girl who loved the sea. " * 140
NUMBERS = [f" {number}" for number in range(1024)]


@pytest.fixture
def every_mask_is_slow(monkeypatch):
    monkeypatch.setattr("tokenspool.worker.engine.native.masks.ALLOWANCE", 1e-9)
    monkeypatch.setattr("tokenspool.worker.engine.native.masks.MAX_DEBT", -1)
    monkeypatch.setattr("tokenspool.worker.text.text_engine.CHUNK_INTERVAL", 0)


def test_a_long_prompt_is_not_tokenized_again_for_each_candidate(tiny_folder, monkeypatch):
    tokenize, lengths = PromptEncoder.tokenize, []

    def counting(self, texts, *more):
        lengths.extend(map(len, texts))
        return tokenize(self, texts, *more)

    monkeypatch.setattr(PromptEncoder, "tokenize", counting)
    candidates = [f"{a}{b}" for a in "abcdefgh" for b in "aeiou"]
    result = result_of(engine_for(tiny_folder), prompt=STORY, candidates=candidates)
    assert len(result.candidate_logprobs) == 40
    assert sum(lengths) < 2 * len(STORY)


def test_a_cancel_stops_the_tokenizing_of_candidates(tiny_folder, monkeypatch):
    tokenize, begun, dropped, later = PromptEncoder.tokenize, *(threading.Event() for _ in "12"), []

    def held(self, texts, *more):
        if dropped.is_set():
            later.extend(texts)
        begun.set()
        assert dropped.wait(60)
        return tokenize(self, texts, *more)

    monkeypatch.setattr(PromptEncoder, "tokenize", held)
    engine = engine_for(tiny_folder)
    engine.start(assignment("job", {"prompt": STORY, "candidates": NUMBERS}))
    assert begun.wait(60)
    engine.drop("job")
    dropped.set()
    engine._beside.shutdown()
    assert not later


@LOOPS
def test_the_others_go_on_while_a_job_waits_for_its_slow_mask(tiny_folder, monkeypatch, loop):
    grammar = "start: e\ne: e e | CH\nCH: /[a-z]/"
    ambiguous = {"prompt": "a", "grammar": grammar, "min_tokens": 36, "max_tokens": 36}
    advance, waiting, may_go_on = Matcher.advance_all, threading.Event(), threading.Event()

    def held_in_the_background(self, *more):
        if threading.current_thread() is not threading.main_thread():
            waiting.set()
            assert may_go_on.wait(60)
        return advance(self, *more)

    monkeypatch.setattr(Matcher, "advance_all", held_in_the_background)
    engine, chunks = engine_for(tiny_folder, loop=loop), []
    engine.start(assignment("slow", ambiguous))
    while not (waiting.is_set() or engine.idle):
        chunks += engine.step()
    engine.start(assignment("plain", {"prompt": "b", "max_tokens": 30, "ignore_eos": True}))
    while not (ended := [each.lease_id for each in chunks if each.finish_reason]):
        chunks += engine.step()
    may_go_on.set()
    assert ended == ["plain"]
    assert unpack(drain(engine)["slow"])[-1]["completion_tokens"] == 36


@LOOPS
def test_masks_from_the_background_change_no_bit_in_a_crowd_or_across_a_takeover(
    tiny_folder, request, loop
):
    usual = {"prompt_token_ids": PREFIX[:12], "max_tokens": 12, "logprobs": True}
    kinds = [{"regex": "([a-z]{3}[0-9])+"}, {"regex": "[0-9]{12}"}, {"regex": "[0-9]{5}"}, {}]
    jobs = [usual | kind | {"seed": seed} for seed in range(2) for kind in kinds]
    expected = results_of(engine_for(tiny_folder), *jobs)

    request.getfixturevalue("every_mask_is_slow")
    engine = engine_for(tiny_folder, kv_tokens=96, loop=loop)
    assert results_of(engine, *jobs) == expected
    assert engine.core.scheduler.preemptions > 0

    engine.start(assignment("first", jobs[1]))
    encoded = drain(engine)["first"]
    for kept in range(1, len(encoded)):
        tokens = [token for each in encoded[:kept] for token in each.token_ids]
        assert len(tokens) < 12
        engine.start(assignment("next", jobs[1], token_ids=tokens, first_token=0.6))
        assert fold("job", unpack(encoded[:kept] + drain(engine)["next"])) == expected[1]


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("poisoned")
    write_poisoned(folder, tiny_folder)
    return folder


def too_big(logits, tokens, positions):
    if 7 in tokens:
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("ending", "fields", "code"),
    [
        ([5], {"grammar": 'start: "a" never\nnever: "b" never'}, "invalid_job"),
        ([5], {"max_tokens": 500, "ignore_eos": True}, "out_of_memory"),
        ([7], {}, "out_of_memory"),
        ([POISON] * 20, {}, "engine_failed"),
    ],
    ids=["a grammar with no way on", "past the cache", "a step too large", "NaN"],
)
def test_the_prefix_that_a_failed_job_shared_stays_in_the_cache(poisoned, ending, fields, code):
    engine = engine_for(poisoned, kv_tokens=208, tamper=too_big)
    good = {"prompt_token_ids": [*PREFIX, 9], "max_tokens": 2, "logprobs": True}
    expected = result_of(engine, **good)
    assert result_of(engine, prompt_token_ids=PREFIX + ending, **fields).error.code == code
    before = engine.core.prompt_tokens
    assert result_of(engine, **good) == expected
    assert engine.core.prompt_tokens - before == 1


def test_the_pages_that_hold_nan_leave_the_cache(poisoned):
    engine, ids = engine_for(poisoned), PREFIX + [POISON] * 40
    for _ in range(2):
        assert result_of(engine, prompt_token_ids=ids).error.code == "engine_failed"
    assert engine.core.prompt_tokens == len(PREFIX) + 2 * 40
