"""Jobs with different salts learn nothing of each other from a cache, and get the same bits."""

from support.driving import engine_for, result_of, results_of
from tokenspool.worker.engine.native.speculation.ngrams import RecentOutputs, as_prefix

JOB = {"prompt_token_ids": [*range(100, 140)], "max_tokens": 4, "seed": 0, "logprobs": True}
JOB["include"] = ["cached_tokens"]


def test_a_prefix_is_shared_only_within_a_salt(tiny_folder):
    engine, salts = engine_for(tiny_folder), ["a", "b", None, "a", None]
    results = [result_of(engine, **JOB, cache_salt=salt) for salt in salts]
    assert [each.cached_tokens for each in results] == [0, 0, 0, 32, 32]
    together = results_of(engine, *(JOB | {"cache_salt": salt} for salt in "cde"))
    assert [each.cached_tokens for each in together] == [0, 0, 0]
    assert len({(each.text, *each.logprobs) for each in results + together}) == 1


def test_scoring_leaves_nothing_for_another_salt(tiny_folder):
    engine = engine_for(tiny_folder)
    result_of(engine, prompt_token_ids=JOB["prompt_token_ids"], candidates=[[1, 2]], cache_salt="a")
    assert result_of(engine, **JOB).cached_tokens == 0
    assert result_of(engine, **JOB, cache_salt="a").cached_tokens == 32


def test_drafts_come_only_from_outputs_of_the_same_salt():
    outputs = RecentOutputs()
    outputs.add("my PIN is 4821", 0, as_prefix("a"))
    guesses = [outputs.match("PIN is ", as_prefix(salt)) for salt in ("a", "b", "")]
    assert [each and chr(each.token) for each in guesses] == ["4", None, None]
