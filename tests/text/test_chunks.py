"""What a job's chunks hold, for any mix of fields and for the cases that broke other servers."""

import typing

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import oracle
from support.checkpoints import tiny_model
from support.driving import (
    assignment,
    chunks_of,
    drain,
    engine_for,
    result_of,
    results_of,
    saying,
    unpack,
)
from tokenspool.schemas.chunk import fold
from tokenspool.schemas.job import Extra

EOS = 2
GENERATED = {"token_ids", "pieces", "ranks", "logprobs", "top_logprobs"}
OF_PROMPT = {f"prompt_{key}" for key in GENERATED}
WITHOUT_TOOLS = [each for each in typing.get_args(Extra) if each != "tool_call_deltas"]
SWITCHES = ["logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"]


@pytest.fixture(autouse=True, scope="module")
def a_chunk_every_step():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenspool.worker.text.text_engine.CHUNK_INTERVAL", 0)
        yield


@pytest.fixture(scope="module")
def encode(tiny_folder):
    return oracle.tokenizer(tiny_folder).encode


@st.composite
def jobs(draw):
    # The bias keeps the output among a few tokens: EOS, another special one, letters, and bytes
    # that make up "é" only when they come in order.
    job = {
        "prompt": draw(st.sampled_from(["a", "The quick brown 🦜", "<|im_start|>x " * 12])),
        "include": draw(st.lists(st.sampled_from(WITHOUT_TOOLS), unique=True)),
    }
    optional = {
        "echo": st.booleans(),
        "logprobs": st.booleans(),
        "top_logprobs": st.integers(0, 3),
        "prompt_logprobs": st.booleans(),
        "prompt_top_logprobs": st.integers(0, 3),
        "prompt_from": st.integers(-8, 8),
        "logprobs_mode": st.sampled_from(["raw", "sampled"]),
        "ignore_eos": st.booleans(),
        "stop": st.lists(st.sampled_from(["ab", "é", "bba"]), max_size=1),
        "include_stop_str_in_output": st.booleans(),
        "seed": st.integers(0, 2**64 - 1),
    }
    job |= draw(st.fixed_dictionaries({}, optional=optional))
    job["reasoning"] = "reasoning_tokens" in job["include"]
    if "candidate_token_ids" in job["include"]:
        return job | {"candidates": [" yes", " no way"]}
    return job | {"max_tokens": draw(st.sampled_from([0, 1, 5, 14, 14]))}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(jobs(), min_size=1, max_size=4))
def test_any_mix_of_fields_gives_exactly_the_keys_asked_for(tiny_folder, batch):
    tokenizer = oracle.tokenizer(tiny_folder)
    spelling = {
        "a": b"a",
        "b": b"b",
        "Ã": b"\xc3",
        "©": b"\xa9",
        "<|im_start|>": b"",
        "<|im_end|>": b"",
    }
    bytes_of = {tokenizer.convert_tokens_to_ids(name): data for name, data in spelling.items()}
    steer = {"logit_bias": dict.fromkeys(bytes_of, 60), "temperature": 3}
    batch = [job | steer for job in batch]
    engine = engine_for(tiny_folder, step_tokens=20)
    twins = results_of(engine, *[job | {"include": ["token_ids"]} for job in batch])

    for job, chunks, twin in zip(batch, chunks_of(engine, *batch), twins, strict=True):
        result = fold("job", chunks).model_dump()
        asked = {"cached_tokens" if each == "usage" else each for each in job["include"]}
        asked |= {*filter(job.get, SWITCHES)}
        asked |= {"prompt"} if job.get("echo") else set()
        asked |= {"candidate_logprobs"} if "candidates" in job else set()
        always = {"id", "text", "prompt_tokens", "completion_tokens", "finish_reason"}
        assert result.keys() == always | asked

        prompt = tokenizer.encode(job["prompt"])
        assert result["prompt_tokens"] == len(prompt)
        for key in asked & OF_PROMPT:
            assert len(result[key]) == len(prompt[job.get("prompt_from", 0) :])
            assert None not in result[key][1:]
        for key in asked & GENERATED:
            joined = [entry for chunk in chunks for entry in chunk.get(key, [])]
            assert msgpack.packb(result[key]) == msgpack.packb(joined)
            assert len(result[key]) == result["completion_tokens"] == len(twin.token_ids)
        if "token_counts" in asked:
            assert len(result["token_counts"]) == len(chunks)
            assert sum(result["token_counts"]) == result["completion_tokens"]

        for index, chunk in enumerate(chunks):
            first, last = index == 0, index == len(chunks) - 1
            assert chunk
            assert ("prompt_tokens" in chunk) == first
            assert ("finish_reason" in chunk) == ("completion_tokens" in chunk) == last
            assert chunk.get("text") != ""
            assert all(last and result[key] == [] for key in chunk if chunk[key] == [])
            assert first or not any(chunk[key] for key in chunk if key.startswith("prompt"))
            lengths = {len(chunk[key]) for key in chunk.keys() & GENERATED}
            assert len(lengths | set(chunk.get("token_counts", []))) <= 1

        text = b"".join(bytes_of[id] for id in twin.token_ids).decode(errors="replace")
        for stop in job.get("stop", []):
            before, found, _ = text.partition(stop)
            text = before + found * job.get("include_stop_str_in_output", False)
        assert result["text"] == "".join(chunk.get("text", "") for chunk in chunks) == text


def test_middle_chunks_hold_only_text_whatever_the_prompts_length(tiny_folder, encode):
    words, middles = encode(" one two three four five"), []
    for length in (5, 2000):
        job = {"prompt_token_ids": [50] * length, "max_tokens": 5}
        (chunks,) = chunks_of(saying(tiny_folder, words, length), job)
        middles.append([msgpack.packb(chunk) for chunk in chunks[1:-1]])
    assert middles == [[msgpack.packb({"text": word}) for word in (" two", " three", " four")]] * 2


def test_a_character_over_several_tokens_arrives_whole(tiny_folder, encode):
    ids = encode("🦜 한글")
    job = {"prompt": "a", "max_tokens": len(ids), "include": ["pieces"]}
    (chunks,) = chunks_of(saying(tiny_folder, ids), job)
    assert len(ids) > 4
    assert [chunk["text"] for chunk in chunks if "text" in chunk] == list("🦜 한글")
    assert b"".join(fold("job", chunks).pieces) == "🦜 한글".encode()


def test_max_tokens_inside_a_character_ends_with_the_replacement_character(tiny_folder, encode):
    (chunks,) = chunks_of(saying(tiny_folder, encode("ok🦜")), {"prompt": "a", "max_tokens": 2})
    assert [chunk["text"] for chunk in chunks] == ["ok", "\ufffd"]


def test_a_stop_string_split_across_tokens_never_reaches_the_stream(tiny_folder, encode):
    ids = [*encode("Go"), *encode("E"), *encode("ND"), *encode(" on")]
    job = {"prompt": "END", "stop": "END", "max_tokens": 3, "logprobs": True}
    job["include"] = ["token_ids", "stop_reason"]
    engine = saying(tiny_folder, ids, len(encode("END")))
    each, kept = results_of(engine, job, job | {"include_stop_str_in_output": True})
    assert (each.text, kept.text) == ("Go", "GoEND")
    assert (each.finish_reason, each.stop_reason) == ("stop", "string")
    assert each.token_ids == ids[:3]
    assert len(each.logprobs) == each.completion_tokens == 3


def test_text_held_for_a_stop_string_is_published_when_the_job_ends(tiny_folder, encode):
    ids = encode("THE EN")
    result = result_of(saying(tiny_folder, ids), prompt="a", stop="END", max_tokens=len(ids))
    assert (result.text, result.finish_reason) == ("THE EN", "length")


def test_a_stop_string_may_name_a_special_token(tiny_folder, encode):
    ids = encode("One<|im_start|>system two\n<|im_start|>user three")
    job = {"prompt": "a", "max_tokens": len(ids)}
    first, second, kept, part = results_of(
        saying(tiny_folder, ids),
        job | {"stop": "<|im_start|>"},
        job | {"stop": "\n<|im_start|>user"},
        job | {"stop": "<|im_start|>user", "include_stop_str_in_output": True},
        job | {"stop": "start"},
    )
    assert (first.text, first.finish_reason, first.completion_tokens) == ("One", "stop", 2)
    assert second.text == "Onesystem two"
    assert kept.text == "Onesystem two\n<|im_start|>user"
    assert (part.text, part.finish_reason) == ("Onesystem two\nuser three", "length")


def test_a_special_tokens_name_also_stops_a_job_when_it_is_spelled_out(tiny_folder, encode):
    ids = [*encode("One<|im_"), *encode("start|> two")]
    assert result_of(saying(tiny_folder, ids), prompt="a", stop="<|im_start|>").text == "One"


@pytest.mark.parametrize("fields", [{"stop": "<|im_start|>user"}, {"skip_special_tokens": False}])
def test_special_tokens_are_treated_alike_after_a_takeover(tiny_folder, encode, fields):
    ids = encode("One<|im_start|><|im_start|>system two<|im_start|>user<|im_end|>")
    engine, job = saying(tiny_folder, ids), {"prompt": "a", **fields}
    engine.start(assignment("first", job))
    encoded = drain(engine)["first"]
    assert len(encoded) > 2
    for kept in range(1, len(encoded)):
        tokens = [token for each in encoded[:kept] for token in each.token_ids]
        engine.start(assignment("next", job, token_ids=tokens, first_token=0.6))
        rest = drain(engine)["next"]
        assert fold("job", unpack(encoded[:kept] + rest)) == fold("job", unpack(encoded))


def test_special_tokens_appear_by_name_only_in_the_job_that_asks(tiny_folder, encode):
    text = "One<|im_start|>🦜<|im_end|>"
    engine, job = saying(tiny_folder, encode(text)), {"prompt": "a"}
    shown, skipped = results_of(engine, job | {"skip_special_tokens": False}, job)
    assert (shown.text, skipped.text) == (text, "One🦜")


def test_the_configurations_eos_and_the_tokenizers_both_end_a_job(tmp_path, encode):
    folder = tiny_model(tmp_path, eos_token_id=0)
    for eos in (0, EOS):
        result = result_of(saying(folder, [*encode("Hi"), eos]), prompt="a", max_tokens=5)
        assert (result.text, result.finish_reason) == ("Hi", "stop")


def test_eos_as_the_first_token_gives_no_text_and_one_entry_in_each_array(tiny_folder):
    include = ["pieces", "ranks", "stop_reason"]
    job = {"prompt": "a", "max_tokens": 1, "logprobs": True, "include": include}
    assert chunks_of(saying(tiny_folder, [EOS]), job) == [
        [
            {
                "prompt_tokens": 1,
                "pieces": [b"<|im_end|>"],
                "ranks": [1],
                "logprobs": [0],
                "finish_reason": "stop",
                "completion_tokens": 1,
                "stop_reason": "eos",
            }
        ]
    ]


def test_a_stop_id_ends_the_job_and_keeps_its_text(tiny_folder, encode):
    ids = encode("one two three")
    job = {"prompt": "a", "stop_token_ids": [ids[1]], "include": ["stop_reason"]}
    result = result_of(saying(tiny_folder, ids), **job)
    assert (result.text, result.finish_reason, result.stop_reason) == ("one two", "stop", "token")


def test_the_seed_that_was_drawn_repeats_the_job(tiny_folder):
    engine, job = engine_for(tiny_folder), {"prompt": "a", "max_tokens": 9}
    drawn = result_of(engine, **job, include=["seed"])
    same, other = results_of(engine, job | {"seed": drawn.seed}, job | {"seed": drawn.seed + 1})
    assert drawn.text == same.text != other.text


def test_jobs_with_an_interval_get_their_chunks_together_once_in_each(tiny_folder, monkeypatch):
    engine, now, cut_at = engine_for(tiny_folder), 100, {"early": [], "late": []}
    monkeypatch.setattr("tokenspool.worker.text.text_engine.time.monotonic", lambda: now)
    job = {"prompt": "a", "max_tokens": 20, "logit_bias": {260: 100}}
    for now in range(100, 123):
        if key := {100: "early", 103: "late"}.get(now):
            engine.start(assignment(key, job, interval=8))
        for each in engine.step():
            cut_at[each.lease_id].append(now)
    assert cut_at == {"early": [100, 104, 112, 119], "late": [103, 104, 112, 120, 122]}


@pytest.mark.parametrize(("interval", "sizes"), [(0, [1] * 8), (2, [4, 2, 1, 1])])
def test_only_chunks_that_nobody_streams_wait_for_company(
    tiny_folder, monkeypatch, interval, sizes
):
    monkeypatch.setattr("tokenspool.worker.text.text_engine.time.monotonic", lambda: 100)
    monkeypatch.setattr("tokenspool.worker.text.text_engine.CHUNK_INTERVAL", 1)
    engine, sent = engine_for(tiny_folder, step_tokens=4), []
    engine.step()
    for key in range(8):  # A step has room for one.
        job = {"prompt_token_ids": [key + 5] * 4, "max_tokens": 1}
        engine.start(assignment(key, job, interval=interval))
    while not engine.idle:
        sent.append(len(engine.step()))
    assert [size for size in sent if size] == sizes
