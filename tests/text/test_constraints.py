"""Random weights know no syntax, so whatever structure the output has is the constraint's."""

import json
import re
import threading

import pytest

from support.checkpoints import tiny_model
from support.driving import assignment, drain, engine_for, result_of, results_of
from tokenspool.worker.text.constraints.matcher import ConstraintCompiler

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pet": {"enum": ["cat", "🦜"]},
    },
    "required": ["name", "age", "pet"],
    "additionalProperties": False,
}


def test_each_job_of_a_batch_follows_its_own_constraint(tiny_folder):
    kinds = [
        {"json_schema": SCHEMA},
        {"regex": r"[0-9]{3}-[A-Z]{2}/é"},
        {"grammar": 'start: "(" start ")" | "x"'},
        {"grammar": 'root ::= ("yes" | "no") "!"'},
    ]
    jobs = [{"prompt": "a", "seed": seed, **kind} for kind in kinds for seed in range(5)]
    results = results_of(engine_for(tiny_folder), *jobs)
    assert {result.finish_reason for result in results} == {"stop"}
    texts = [result.text for result in results]
    for person in map(json.loads, texts[:5]):
        assert list(person) == ["name", "age", "pet"]
        assert len(person["name"]) <= 6
        assert 3 <= person["age"] <= 120
        assert person["pet"] in ("cat", "🦜")
    assert all(re.fullmatch(r"[0-9]{3}-[A-Z]{2}/é", text) for text in texts[5:10])
    assert all(
        text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2) for text in texts[10:15]
    )
    assert set(texts[15:]) <= {"yes!", "no!"}


def test_min_tokens_lengthens_a_constrained_output_only_where_it_can(tiny_folder):
    job = {"prompt": "a", "min_tokens": 5, "logit_bias": {2: 100}}
    longer, fixed = results_of(
        engine_for(tiny_folder), job | {"regex": "[0-9]+"}, job | {"regex": "7"}
    )
    assert re.fullmatch("[0-9]{5}", longer.text)
    assert (fixed.text, fixed.finish_reason) == ("7", "stop")


def test_a_constrained_output_that_is_cut_short_says_length(tiny_folder):
    result = result_of(engine_for(tiny_folder), prompt="a", json_schema=SCHEMA, max_tokens=3)
    assert result.finish_reason == "length"


@pytest.mark.parametrize("loop", [(), (True, [8, 64])], ids=["plain", "as on a GPU"])
def test_max_tokens_at_the_very_end_of_a_constraint_says_stop(tiny_folder, loop):
    job = {"prompt": "a", "max_tokens": 3, "logit_bias": {2: -100}, "include": ["stop_reason"]}
    whole, could_go_on, cut = results_of(
        engine_for(tiny_folder, loop=loop),
        *(job | {"regex": f"[0-9]{{{digits}}}"} for digits in ("3", "3,4", "4")),
    )  # This tokenizer has a token for each digit, and none for two.
    assert (whole.finish_reason, whole.stop_reason, whole.completion_tokens) == ("stop", None, 3)
    assert could_go_on.finish_reason == cut.finish_reason == "length"


def test_constraints_work_when_the_tokenizer_has_more_tokens_than_the_logits(tmp_path):
    engine = engine_for(tiny_model(tmp_path, vocab_size=49_101))
    job = {"prompt": "a", "regex": "[a-z ]{30}", "min_tokens": 2}
    results = results_of(engine, *[job | {"seed": seed} for seed in range(3)])
    assert all(re.fullmatch("[a-z ]{30}", each.text) for each in results)


def test_the_batch_goes_on_while_a_constraint_compiles(tiny_folder, monkeypatch):
    compile_constraint, may_finish = ConstraintCompiler.__call__, threading.Event()

    def slowly(self, job, *more):
        assert job.regex is None or may_finish.wait(60)
        return compile_constraint(self, job, *more)

    monkeypatch.setattr(ConstraintCompiler, "__call__", slowly)
    engine = engine_for(tiny_folder)
    engine.start(assignment("slow", {"prompt": "a", "regex": "b"}))
    engine.start(assignment("plain", {"prompt": "a", "max_tokens": 20}))
    while not (ended := [each.lease_id for each in engine.step() if each.finish_reason]):
        pass
    may_finish.set()
    assert ended == ["plain"]
    assert drain(engine)["slow"][-1].finish_reason == "stop"


def test_allowed_tokens_narrow_a_grammar_which_can_still_end_or_else_says_why_not(tiny_folder):
    digit, letter = 33, 81  # "1" and "a".
    narrowed, impossible, none_left = results_of(
        engine_for(tiny_folder),
        {"prompt": "A", "regex": "[0-9]{3}", "allowed_token_ids": [digit, letter]},
        {"prompt": "A", "regex": "[0-9]b", "allowed_token_ids": [digit, letter]},
        {"prompt": "A", "allowed_token_ids": [letter], "bad_words": ["a"]},
    )
    assert (narrowed.text, narrowed.finish_reason) == ("111", "stop")
    assert (
        impossible.error.message == '"allowed_token_ids" leaves no token that "regex" allows next'
    )
    assert none_left.error.message == '"allowed_token_ids" leaves no token'
