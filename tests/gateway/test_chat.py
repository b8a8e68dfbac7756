"""/v1/chat/completions through the `openai` package, on real weights."""

from typing import Literal

import pytest
from pydantic import BaseModel

from support.checkpoints import SMOL
from support.gateway import strict_json
from tests.gateway.shapes import chat, counts, joined, stream_chat
from tokenspool import Client, Job

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


def joined_bytes(logprobs):
    return b"".join(bytes(entry["bytes"]) for entry in logprobs["content"])


def test_an_answer_is_the_native_jobs_without_the_entry_of_eos(smol, smol_stack):
    request = {"messages": MESSAGES, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    body = chat(smol, SMOL, **request)
    with Client(smol_stack.url, SMOL) as client:
        native = client.submit(Job(**request, include=["stop_reason"])).result()
    [choice] = body["choices"]
    entries = choice["logprobs"]["content"]
    assert (choice["finish_reason"], native.stop_reason) == ("stop", "eos")
    assert "Paris" in native.text
    assert choice["message"]["content"] == native.text == joined_bytes(choice["logprobs"]).decode()
    assert [entry["logprob"] for entry in entries] == native.logprobs[:-1]
    assert [
        [(bytes(top["bytes"]), top["logprob"]) for top in entry["top_logprobs"]]
        for entry in entries
    ] == [[(each.piece, each.logprob) for each in top] for top in native.top_logprobs[:-1]]
    assert body["usage"]["prompt_tokens"] == native.prompt_tokens
    assert body["usage"]["completion_tokens"] == len(entries) + 1


def test_a_cut_stop_string_has_no_entries(smol):
    request = {"messages": MESSAGES, "temperature": 0, "logprobs": True, "stop": " of France"}
    [choice] = chat(smol, SMOL, **request)["choices"]
    assert choice["message"]["content"] == "The capital"
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["The", " capital"]


@pytest.mark.parametrize(
    "ending",
    [
        {},
        {"stop": ["e ", "ing"]},
        {"logit_bias": {"2": 8}},
        {"logit_bias": {"1": 10}, "stop": ["e ", "ing"]},
    ],
    ids=["length", "stop string", "EOS", "special tokens, then a stop string"],
)
def test_a_seeded_request_gives_the_same_streamed_and_not(tiny, ending):
    request = {"messages": MESSAGES, "n": 6, "seed": 5, "max_completion_tokens": 100, **ending}
    request |= {"logprobs": True, "top_logprobs": 2}
    body = chat(tiny, "tiny", **request)
    *events, last = stream_chat(tiny, "tiny", **request, stream_options={"include_usage": True})
    for index, choice in enumerate(body["choices"]):
        whole = choice["message"]["content"], choice["logprobs"], choice["finish_reason"]
        assert joined(events, index) == whole
    assert ("stop" in [choice["finish_reason"] for choice in body["choices"]]) == bool(ending)
    assert (last["choices"], counts(last)) == ([], counts(body))
    assert len({event["id"] for event in events}) == 1


def test_each_event_has_the_exact_bytes_of_its_own_tokens(tiny):
    request = {"messages": MESSAGES, "logprobs": True, "seed": 0}
    first, *events = stream_chat(tiny, "tiny", **request, extra_body={"regex": "(🦜 한글){9}"})
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    for [choice] in (event["choices"] for event in events):
        assert joined_bytes(choice["logprobs"]).decode() == choice["delta"].get("content", "")
    text, logprobs, _ = joined(events)
    assert text == "🦜 한글" * 9
    assert logprobs["content"][0]["token"].startswith("\\xf0")


def test_the_packages_stream_helper_gathers_the_same_answer(tiny):
    request = {"messages": MESSAGES, "seed": 3, "stop": "ing", "logprobs": True}
    with tiny.openai.chat.completions.stream(model="tiny", **request) as stream:
        [gathered] = stream.get_final_completion().choices
    [choice] = chat(tiny, "tiny", **request)["choices"]
    assert gathered.message.content == choice["message"]["content"]
    assert [entry.to_dict() for entry in gathered.logprobs.content] == choice["logprobs"]["content"]


def test_the_packages_parse_gets_its_schema_honoured(smol):
    class Answer(BaseModel):
        capital: Literal["Lyon", "Paris"]

    request = {"messages": MESSAGES, "response_format": Answer, "temperature": 0, "max_tokens": 40}
    [choice] = smol.openai.chat.completions.parse(model=SMOL, **request).choices
    assert choice.message.parsed == Answer(capital="Paris")


def test_json_object_gives_an_object(smol):
    request = {"messages": MESSAGES, "response_format": {"type": "json_object"}}
    body = chat(smol, SMOL, **request, temperature=0, max_tokens=60)
    assert isinstance(strict_json(body["choices"][0]["message"]["content"]), dict)


def test_a_time_limit_reads_as_length(tiny):
    body = chat(
        tiny, "tiny", messages=MESSAGES, extra_body={"time_limit": 1e-6, "ignore_eos": True}
    )
    assert body["choices"][0]["finish_reason"] == "length"
    assert body["usage"]["total_tokens"] < 2048


def test_a_format_with_no_schema_gives_json_and_top_p_0_the_greedy_answer(smol):
    request = {"messages": MESSAGES, "response_format": {"type": "json_schema", "json_schema": {}}}
    request |= {"max_tokens": 8, "logit_bias": {"32": 100, "2": 100}}  # "0", and then EOS.
    texts = [
        chat(smol, SMOL, **request, **greedy)["choices"][0]["message"]["content"]
        for greedy in ({"top_p": 0}, {"temperature": 0})
    ]
    assert texts[0] == texts[1]
    assert strict_json(texts[0]) == 0


def test_the_last_token_of_an_output_that_its_constraint_ends_keeps_its_entry(smol):
    request = {"messages": MESSAGES, "max_tokens": 2, "logprobs": True}
    [choice] = chat(smol, SMOL, **request, extra_body={"regex": "[0-9]{2}"})["choices"]
    assert choice["finish_reason"] == "stop"
    assert joined_bytes(choice["logprobs"]).decode() == choice["message"]["content"]
