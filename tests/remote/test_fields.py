"""Every job field on every engine, from one list, in a crowd and across a takeover.

The weights are SmolLM2's, in float32. vLLM's turn comes only under scripts/test-vllm.
"""

import contextlib
import struct
import typing
import uuid

import msgpack
import pytest

from support import oracle
from support.checkpoints import SMOL, with_tools
from support.driving import engine_for, result_of
from support.judge import EOS, judge
from support.plain import fcall, fold, follow, result, submit, wait_for_chunk
from support.replies import tool
from support.seeing import picture, user
from support.servers.gguf_file import write_gguf
from support.servers.real import HAS_VLLM, LlamaServer, VllmServer
from support.stack import Stack, wait_until
from tokenspool.schemas.job import Extra, Job

CONTEXT = 256
COUNT = "one two one two one two one"
ASK = [{"role": "user", "content": "Ada is 36. Give her name and age."}]
HELLO = [{"role": "user", "content": "Say hi."}]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
CALL = {"messages": ASK, "tools": [tool("save", **PERSON["properties"])], "max_tokens": 80}
PONDER = {"messages": HELLO, "chat_template_kwargs": {"ponder": True}}
SCORES = {"logprobs": True, "top_logprobs": 3}
PROMPT_SCORES = {"prompt_logprobs": True, "prompt_top_logprobs": 2}
PROMPT_ARRAYS = ["prompt_token_ids", "prompt_pieces", "prompt_ranks"]
PARROTS = "🦜🦜🦜🦜🦜"  # A token ends inside each of these.


def is_(**expected):
    return lambda result: {key: result[key] for key in expected} == expected


# Each job is greedy and has 12 tokens, unless it says otherwise. `judge` checks all of them against
# transformers, and some have a further check of their own.
CASES = {
    "plain": {"prompt": "Once upon a time,", "add_special_tokens": False},
    "ids": (
        {"prompt_token_ids": [504, 2644, 314], "echo": True, "include": ["pieces", "token_counts"]},
        lambda r: (r["prompt"], b"".join(r["pieces"]).decode()) == ("The cat is", r["text"]),
    ),
    "eos": (
        {"messages": HELLO, "max_tokens": 60, "logit_bias": {"2": 8}, "include": ["stop_reason"]},
        is_(finish_reason="stop", stop_reason="eos"),
    ),
    "eos is ordinary": (
        {"messages": HELLO, "logit_bias": {"2": 100}, "max_tokens": 4, "ignore_eos": True}
        | {"skip_special_tokens": False},
        is_(text="<|im_end|>" * 4, finish_reason="length"),
    ),
    "min_tokens": (
        {"messages": HELLO, "logit_bias": {"2": 100}, "min_tokens": 6},
        is_(completion_tokens=7, finish_reason="stop"),
    ),
    "stop string": (
        {"prompt": "1, 2, 3,", "stop": [", 7"], "max_tokens": 200}
        | {"include": ["stop_reason", "stop_string"]},
        is_(text=" 4, 5, 6", stop_reason="string", stop_string=", 7"),
    ),
    "stop string kept": (
        {"prompt": "1, 2, 3,", "stop": [", 6"], "include_stop_str_in_output": True},
        is_(text=" 4, 5, 6"),
    ),
    "stop id": (
        {"prompt": "1, 2, 3,", "stop_token_ids": [38], "include": ["stop_reason"]},
        is_(text=" 4, 5, 6", stop_reason="token"),
    ),
    "time limit": (
        {"prompt": "1, 2, 3,", "time_limit": 1e-6, "max_tokens": 200},
        lambda r: r["finish_reason"] == "time_limit" and r["completion_tokens"] >= 1,
    ),
    "the context ends it": (
        {"prompt_token_ids": [500] * (CONTEXT - 3), "max_tokens": None, "ignore_eos": True},
        is_(completion_tokens=3, finish_reason="length"),
    ),
    "top_k": {"prompt": "A", "temperature": 2, "top_k": 3, "seed": 1},
    "top_p": {"prompt": "A", "temperature": 0.6, "top_p": 0.3, "seed": 2**64 - 1},
    "min_p": {"prompt": "A", "temperature": 1.5, "min_p": 0.4, "seed": -5},
    "repetition": {"prompt": COUNT, "repetition_penalty": 1.8},
    "presence": {"prompt": COUNT, "presence_penalty": 2, "max_tokens": 20},
    "frequency": {"prompt": COUNT, "frequency_penalty": 1, "max_tokens": 20},
    "all penalties": {"prompt": COUNT, "repetition_penalty": 1.05, "max_tokens": 20}
    | {"presence_penalty": 0.7, "frequency_penalty": 0.4},
    "logprobs": {"prompt": "Once upon a time,", **SCORES},
    "ranks of unlikely tokens": (
        {
            "prompt": "A",
            "logit_bias": {"3000": 40},
            "max_tokens": 3,
            "include": ["ranks"],
            **SCORES,
        },
        lambda r: r["ranks"][0] > 100,
    ),
    "split characters": ({"prompt": PARROTS, "max_tokens": 9}, is_(text="🦜🦜🦜")),
    "scores of split characters": {"prompt": PARROTS, "max_tokens": 5, **SCORES},
    "prompt scores": {"prompt": "The sky is blue, and the grass is green 🦜.", **PROMPT_SCORES},
    "only prompt scores": {"prompt": "The sky is blue", "max_tokens": 0, **PROMPT_SCORES}
    | {"include": PROMPT_ARRAYS},
    "the end of a full context": {"prompt_token_ids": [500] * CONTEXT, "max_tokens": 0}
    | {"prompt_from": -3, **PROMPT_SCORES},
    "candidates": {"prompt": "The sky is", "max_tokens": None}
    | {"candidates": [" blue", " green", " blue and clear", " blue and grey", " 🦜"]},
    "candidates with eos": {"prompt": "The sky is", "candidates": [" blue", " not"]}
    | {"max_tokens": None, "candidate_eos": True, "include": ["candidate_token_ids"]},
    "many candidates": {"prompt_token_ids": [504], "max_tokens": None}
    | {"candidates": [[id] for id in range(260, 400)]},
    "schema": {"messages": ASK, "json_schema": PERSON, "max_tokens": 60},
    "sampled schema": {"messages": HELLO, "json_schema": PERSON, "max_tokens": 60}
    | {"temperature": 1, "seed": 3, "logprobs": True},
    "regex": {"messages": HELLO, "regex": "[a-z]{3,12} [0-9]{2} é", "max_tokens": 60},
    "regex against the model's will": {"prompt": "1, 2, 3,", "regex": "[A-Z][a-z]{2,9}!"}
    | {"logit_bias": dict.fromkeys(map(str, range(17, 49)), 30)},
    "regex with a penalty": {"prompt": COUNT, "regex": "( (one|two|six)){5}"}
    | {"repetition_penalty": 1.5, "max_tokens": 30},
    "grammar": (
        {"messages": HELLO, "grammar": 'start: ("yes" | "no") ", " /[0-9]/', "min_tokens": 11},
        lambda r: r["finish_reason"] == "stop" and r["text"][:-1] in ("yes, ", "no, "),
    ),
    "tools that are not called": (CALL | {"max_tokens": 6}, is_(tool_calls=[])),
    "required call": (
        CALL
        | {"tool_choice": "required", "parallel_tool_calls": False}
        | {"include": ["tool_call_deltas"]},
        lambda r: (
            [each["arguments"] for each in r["tool_calls"]]
            == ["".join(each["arguments"] for each in r["tool_call_deltas"])]
        ),
    ),
    "thinking": (
        PONDER | {"reasoning": True, "reasoning_effort": "high", "max_tokens": 5},
        lambda r: r["reasoning"] and not r["text"],
    ),
    "thinking budget": (
        PONDER | {"reasoning_budget": 4, "min_tokens": 12, "include": ["reasoning_tokens"]},
        lambda r: r["reasoning"] and r["text"] and r["reasoning_tokens"] == 4,
    ),
    "budget and schema": PONDER | {"reasoning_budget": 3, "json_schema": PERSON, "max_tokens": 70},
    "about the job": (
        {"prompt": "Hi", "max_tokens": 2, "include": ["seed", "model", "timings", "cached_tokens"]},
        lambda r: r["model"]["name"] == SMOL and r["timings"]["total"] > 0 <= r["cached_tokens"],
    ),
    "sampled logprobs": (
        {"prompt": "Hi", "logprobs": True, "logprobs_mode": "sampled", "max_tokens": 2},
        is_(logprobs=[0, 0]),
    ),
    "usage": ({"prompt": "Hi", "max_tokens": 2, "include": ["usage"]}, is_(cached_tokens=0)),
    "salted": {"prompt": "Hi", "cache_salt": "a"},
    "truncated": (
        {"prompt": "a b " * CONTEXT + "1, 2, 3,", "truncate_prompt_tokens": 8, "max_tokens": 6},
        is_(text=" 4, 5,"),
    ),
    "allowed tokens": {"prompt": "1, 2, 3,", "allowed_token_ids": [28, 216, 39, 40, 41]},
    "bad words": (
        {"prompt": "1, 2, 3,", "bad_words": ["4", ", 6"], "max_tokens": 9},
        lambda r: "4" not in r["text"] and ", 6" not in r["text"],
    ),
    "hot": {"prompt": "Hi", "temperature": 5, "max_tokens": 3, "top_k": 50},
    "many alternatives": {"prompt": "Hi", "top_logprobs": 100, "max_tokens": 2},
    "many biases": {"prompt": "Hi", "logit_bias": dict.fromkeys(map(str, range(1100)), -9)},
}
# The cases that an engine refuses, with the field that it must name.
UNSUPPORTED = {
    "native": {},
    "llama.cpp": {"sampled logprobs": "logprobs_mode", "salted": "cache_salt"},
    "vllm": {
        "sampled logprobs": "logprobs_mode",
        "hot": "temperature",
        "many alternatives": "top_logprobs",
        "many biases": "logit_bias",
    },
}


def job_of(name):
    fields = CASES[name][0] if isinstance(CASES[name], tuple) else CASES[name]
    job = {"temperature": 0, "max_tokens": 12} | fields
    job["include"] = ["token_ids", *job.get("include", ())]
    return {key: value for key, value in job.items() if value is not None}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tools(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="module", params=["native", "llama.cpp", *["vllm"] * HAS_VLLM])
def stack(request, tmp_path_factory, model):
    folder, server, settings = tmp_path_factory.mktemp("stack"), None, {"dtype": "float32"}
    if request.param == "llama.cpp":
        gguf = write_gguf(model, folder / "smol.gguf")
        server = LlamaServer(folder, gguf, *LlamaServer.EXACT, slots=8, context=CONTEXT)
    elif request.param == "vllm":
        details = "--enable-prompt-tokens-details"
        server = VllmServer(folder, SMOL, details, slots=8, context=CONTEXT)
    settings = server.settings if server else settings | {"context": CONTEXT, "threads": 1}
    with server or contextlib.nullcontext(), Stack(folder, model, name=SMOL, **settings) as stack:
        stack.engine, stack.beneath = request.param, server
        yield stack


@pytest.fixture(scope="module")
def crowd(stack):
    """The chunks of every case, all run at once."""
    ids = {name: submit(stack.redis, SMOL, job_of(name)) for name in CASES}
    return {name: follow(stack.redis, id, timeout=600) for name, id in ids.items()}


@pytest.fixture(scope="module")
def taken_over(stack, crowd):
    """The same, of those that had several chunks, when another owner published the first half."""
    ids = {}
    for name, chunks in crowd.items():
        if len(chunks) > 1:
            ids[name] = abandon(stack, job_of(name), chunks[: len(chunks) // 2])
    return {name: follow(stack.redis, id, timeout=600) for name, id in ids.items()}


def abandon(stack, job, chunks):
    """Play a worker that claims a job, publishes these chunks, and hands it back."""
    id, worker = uuid.uuid4().hex, stack.worker.presence()
    weights = f"{worker.fingerprint} in {worker.dtype}"
    entries = [
        (id, "gone", seq, msgpack.packb(chunk), struct.pack(f"<{len(ids)}I", *ids), False, 0, 0)
        for seq, chunk in enumerate(chunks, 1)
        for ids in [chunk.get("token_ids", [])]
    ]
    calls = {
        "claim": {"jobs": [(id, "gone", "1")], "model": SMOL, "weights": weights, "slots": 1},
        "publish": {"chunks": entries},
        "hand_back": {"jobs": [(id, "gone", False)]},
    }
    at_once = stack.redis.pipeline()
    at_once.fcall("tokenspool_submit", 0, SMOL, id, msgpack.packb(job))
    for name, request in calls.items():
        at_once.fcall(
            f"tokenspool_worker_{name}",
            0,
            msgpack.packb(request, use_bin_type=False),
        )
    at_once.execute()
    return id


def check(stack, model, name, chunks):
    result = fold(chunks)
    if field := UNSUPPORTED[stack.engine].get(name):
        assert result["error"]["code"] == "unsupported"
        assert f'"{field}" is not supported by the {stack.engine}' in result["error"]["message"]
        return
    judge(model, job_of(name), result)
    if isinstance(CASES[name], tuple):
        assert CASES[name][1](result), result


def test_the_cases_use_every_field_and_every_extra():
    """An adapter needs a server that has one, so that is in test_adapters.py."""
    jobs = [*map(job_of, CASES)]
    assert {"adapter", *(field for job in jobs for field in job)} == Job.model_fields.keys()
    assert {extra for job in jobs for extra in job["include"]} == {*typing.get_args(Extra)}


@pytest.mark.parametrize("name", CASES)
def test_a_field_does_what_transformers_says_or_is_refused(stack, model, crowd, name):
    check(stack, model, name, crowd[name])


def test_every_field_holds_across_a_takeover(stack, model, crowd, taken_over):
    assert {"schema", "presence", "thinking budget", "split characters"} <= taken_over.keys()
    for name, chunks in taken_over.items():
        check(stack, model, name, chunks)
        if not job_of(name)["temperature"] and name != "time limit":
            assert fold(chunks)["token_ids"] == fold(crowd[name])["token_ids"], name


def test_an_image_or_an_adapter_that_the_engine_cannot_take_is_refused_by_name(stack):
    jobs = {"image": {"messages": [user(picture(1))]}, "adapter": {"prompt": "a", "adapter": "x"}}
    lacking = {"native": (), "vllm": ("image",), "llama.cpp": jobs}[stack.engine]
    for name, job in jobs.items():
        error = result(stack.redis, submit(stack.redis, SMOL, job))["error"]
        assert error["code"] == ("unsupported" if name in lacking else "invalid_job")
        assert name in error["message"]


def test_greedy_tokens_equal_transformers(stack, model, crowd):
    prompt = oracle.tokenizer(model).encode(job_of("plain")["prompt"])
    assert fold(crowd["plain"])["token_ids"] == oracle.generate(model, prompt, 12)


@pytest.fixture(scope="module")
def masked_at_every_step(model):
    names = "schema", "regex", "regex against the model's will", "regex with a penalty"
    names += "grammar", "required call", "thinking budget", "budget and schema"
    return {name: result_of(engine_for(model), **job_of(name)).token_ids for name in names}


def test_a_repaired_output_is_the_one_that_a_mask_at_every_step_gives(crowd, masked_at_every_step):
    for name, tokens in masked_at_every_step.items():
        assert fold(crowd[name])["token_ids"] == tokens, name


def test_a_job_that_nobody_streams_gets_every_token_and_score_too(stack, model):
    job = job_of("logprobs") | {"max_tokens": 20, "ignore_eos": True}
    judge(model, job, result(stack.redis, submit(stack.redis, SMOL, job, "INTERVAL", 2)))


def test_a_seed_repeats_a_job_and_another_seed_does_not(stack):
    job = {"prompt": "Once upon a time,", "max_tokens": 8}
    drawn = result(stack.redis, submit(stack.redis, SMOL, job | {"include": ["seed"]}))
    same, other = (
        result(stack.redis, submit(stack.redis, SMOL, job | {"seed": drawn["seed"] + offset}))
        for offset in (0, 1)
    )
    assert drawn["text"] == same["text"] != other["text"]


def test_a_second_job_counts_the_prompt_that_the_first_left_cached(stack):
    job = {"prompt_token_ids": [777] * 140, "max_tokens": 3, "include": ["cached_tokens"]}
    first, second = (result(stack.redis, submit(stack.redis, SMOL, job)) for _ in range(2))
    assert first["cached_tokens"] == 0
    scoring = job | {"max_tokens": 0, "candidates": [[5], [6]]}
    third = result(stack.redis, submit(stack.redis, SMOL, scoring))
    assert min(second["cached_tokens"], third["cached_tokens"]) >= 128


def test_a_job_finds_nothing_cached_by_another_salt(stack):
    job = {"prompt_token_ids": [778] * 140, "max_tokens": 3, "include": ["cached_tokens"]}
    salted = (job | {"cache_salt": salt} for salt in ("a/b", "c", "a/b"))
    results = [result(stack.redis, submit(stack.redis, SMOL, each)) for each in salted]
    if stack.engine == "llama.cpp":
        assert {each["error"]["code"] for each in results} == {"unsupported"}
    else:
        assert [each["cached_tokens"] for each in results] == [0, 0, 128]


def test_a_job_finds_nothing_cached_by_another_tenant_whatever_its_salt(stack):
    job = {"prompt_token_ids": [779] * 140, "max_tokens": 3, "include": ["cached_tokens"]}
    ids = (submit(stack.redis, SMOL, job, "TENANT", tenant) for tenant in "aba")
    cached = [result(stack.redis, id)["cached_tokens"] for id in ids]
    assert cached == [0, 0, 0 if stack.engine == "llama.cpp" else 128]
    if stack.engine != "llama.cpp":
        forged = (submit(stack.redis, SMOL, job | {"cache_salt": salt}) for salt in ("a", "a:"))
        assert [result(stack.redis, id)["cached_tokens"] for id in forged] == [0, 0]


def test_a_cancelled_job_and_a_stopped_one_leave_no_request_running(stack):
    server = stack.beneath
    steps = server and server.steps()
    endless = {"prompt": "1, 2, 3,", "temperature": 0, "logit_bias": {str(EOS): -100}}
    id = submit(stack.redis, SMOL, endless)
    wait_for_chunk(stack.redis, id)
    fcall(stack.redis, "cancel", id)
    assert result(stack.redis, id)["finish_reason"] == "cancelled"
    assert result(stack.redis, submit(stack.redis, SMOL, endless | {"stop": "5"}))["text"] == " 4, "
    if server:  # Left alone, either request would have filled the context.
        wait_until(lambda: not server.requests())
        assert server.steps() - steps < CONTEXT - 20
