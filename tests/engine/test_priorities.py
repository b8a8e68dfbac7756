"""A job of a higher priority waits for no slot, no page and no prompt of a lower one."""

import pytest

from support.driving import assignment, engine_for
from tokenspool.worker.handoff import HIGH, LOW, NORMAL


def start(engine, key, priority, prompt_tokens, max_tokens=500):
    """No two keys' prompts begin alike."""
    ids = [100 + sum(key.encode()), *range(200, 199 + prompt_tokens)]
    job = {"prompt_token_ids": ids, "max_tokens": max_tokens, "ignore_eos": True}
    engine.start(assignment(key, job, priority=priority))


def steps_to_first_chunk(engine, key):
    for steps in range(1, 200):
        if any(chunk.lease_id == key for chunk in engine.step()):
            return steps
    return None


def run(engine, steps):
    for _ in range(steps):
        engine.step()


@pytest.mark.parametrize("prompt_tokens", [10, 250])
@pytest.mark.parametrize(
    ("limits", "low_prompt", "steps_before"),
    [
        ({"max_jobs": 8}, 5, 4),
        ({"kv_tokens": 8 * 48}, 33, 12),
        ({"max_jobs": 9}, 900, 1),
        ({"max_jobs": 9, "step_tokens": 8}, 1, 4),
    ],
    ids=["slots", "pages", "long prompts", "decodes fill the step"],
)
def test_a_high_job_takes_as_few_steps_in_a_full_engine_as_in_an_idle_one(
    tiny_folder, limits, low_prompt, steps_before, prompt_tokens
):
    limits = {"step_tokens": 32} | limits
    idle = engine_for(tiny_folder, **limits)
    start(idle, "high", HIGH, prompt_tokens)
    expected = steps_to_first_chunk(idle, "high")

    full = engine_for(tiny_folder, **limits)
    for key in "abcdefgh":
        start(full, key, LOW, low_prompt)
    run(full, steps_before)
    start(full, "high", HIGH, prompt_tokens)
    assert steps_to_first_chunk(full, "high") == expected


def test_the_youngest_of_the_lowest_priority_is_preempted_and_goes_on_afterwards(tiny_folder):
    engine = engine_for(tiny_folder, max_jobs=3)
    for key, priority in {"old": LOW, "young": LOW, "normal": NORMAL}.items():
        start(engine, key, priority, 5)
        engine.step()
    start(engine, "high", HIGH, 5, max_tokens=3)
    engine.step()
    assert engine.load().stalled == ["young"]
    run(engine, 3)
    assert (engine.load().waiting, engine.load().preemptions) == (0, 1)


def test_an_equal_priority_preempts_nothing(tiny_folder):
    engine = engine_for(tiny_folder, max_jobs=1)
    for key in ("first", "second"):
        start(engine, key, HIGH, 5)
        run(engine, 2)
    assert (engine.load().stalled, engine.load().preemptions) == (["second"], 0)


def test_nothing_is_preempted_for_a_job_that_would_not_fit_even_then(tiny_folder):
    engine = engine_for(tiny_folder, kv_tokens=320)
    start(engine, "first", HIGH, 200)
    start(engine, "low", LOW, 5)
    run(engine, 2)
    start(engine, "second", HIGH, 200)
    run(engine, 2)
    load = engine.load()
    assert (load.stalled, load.preemptions, load.starved_priority) == (["second"], 0, HIGH)


def test_a_high_job_that_grows_takes_its_pages_from_an_older_low_one(tiny_folder):
    engine = engine_for(tiny_folder, kv_tokens=64)
    start(engine, "low", LOW, 17)
    engine.step()
    start(engine, "high", HIGH, 30)
    run(engine, 6)
    assert engine.load().stalled == ["low"]


def test_low_prompts_keep_steps_short_only_while_higher_jobs_are_about(tiny_folder):
    def steps_of_a_low_prompt(key):
        start(engine, key, LOW, 128, max_tokens=1)
        return steps_to_first_chunk(engine, key)

    engine = engine_for(tiny_folder, step_tokens=64)
    assert steps_of_a_low_prompt("a") == 2
    start(engine, "high", HIGH, 16, max_tokens=1)
    assert steps_of_a_low_prompt("b") == 1 + 8
    start(engine, "filler", LOW, 1, max_tokens=64)
    run(engine, 64)
    assert steps_of_a_low_prompt("c") == 2
