"""One conversation, spelled for each API, is one job and gets the same tokens."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.apis.shapes import deltas, message, posted, respond, text_of
from tokenspool.producer.anthropic.request import MessagesRequest
from tokenspool.producer.openai.chat import ChatRequest
from tokenspool.producer.openai.responses.request import ResponsesRequest

SYSTEM, QUESTION, ASIDE = "Be brief.", "Is it warm in Zürich?", "Let me look."
CITY = {"city": "Zürich"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
NAMED = {"name": "get_weather", "description": "Get the weather."}
CALL = {"name": "get_weather", "arguments": json.dumps(CITY, ensure_ascii=False)}

CHAT = {
    "tools": [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": ASIDE, "reasoning_content": "Hm."}
        | {"tool_calls": [{"id": "a", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": "17 C"},
        {"role": "user", "content": "Make a rhyme of that."},
    ],
    "max_tokens": 10,
}
RESPONSES = {
    "tools": [{"type": "web_search"}, {"type": "function", **NAMED, "parameters": SCHEMA}],
    "instructions": SYSTEM,
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "content": ASIDE},
        {"type": "function_call", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "17 C"},
        CHAT["messages"][-1],
    ],
    "max_output_tokens": 10,
}
MESSAGES = {
    "tools": [NAMED | {"input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "search"}],
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}],
        },
        {"role": "assistant", "content": ASIDE},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "get_weather", "input": CITY}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": "17 C"}],
        },
        CHAT["messages"][-1],
    ],
    "max_tokens": 10,
}
JSON = {"type": "json_schema", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("chat", "responses", "messages"),
    [
        ({}, {}, {}),
        (
            {"tool_choice": "required"},
            {"tool_choice": "required"},
            {"tool_choice": {"type": "any"}},
        ),
        (
            {
                "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
                "parallel_tool_calls": False,
            },
            {
                "tool_choice": {"type": "function", "name": "get_weather"},
                "parallel_tool_calls": False,
            },
            {
                "tool_choice": {
                    "type": "tool",
                    "name": "get_weather",
                    "disable_parallel_tool_use": True,
                }
            },
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": JSON}, "tools": []},
            {"text": {"format": JSON}, "tools": []},
            {"output_config": {"format": JSON}, "tools": []},
        ),
        (
            {"reasoning_effort": "none"},
            {"reasoning": {"effort": "none"}},
            {"thinking": {"type": "disabled"}},
        ),
        (
            {"reasoning_budget": 5, "stop": ["x"]},
            {"reasoning_budget": 5, "stop": ["x"]},
            {"thinking": {"type": "enabled", "budget_tokens": 5}, "stop_sequences": ["x"]},
        ),
    ],
)
def test_each_api_makes_the_same_job_but_for_what_it_reports(chat, responses, messages):
    def job(kind, body):
        [job] = kind.read({"model": "m", "top_k": 3} | body).translate().jobs
        return job.model_dump(exclude={"include"})

    expected = job(ChatRequest, CHAT | chat)
    assert job(ResponsesRequest, RESPONSES | responses) == expected
    assert job(MessagesRequest, MESSAGES | messages) == expected


def test_a_seeded_conversation_gets_the_same_tokens_on_every_api_in_one_crowd(granite):
    asked = {"model": "m", "seed": 7, "temperature": 1.3}
    scored = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    chat = posted(granite, "/v1/chat/completions", **CHAT, **asked, logprobs=True, top_logprobs=2)
    with ThreadPoolExecutor() as pool:
        crowd = [
            pool.submit(call, granite, **body, **asked, stream=stream)
            for call, body in ((respond, RESPONSES | scored), (message, MESSAGES))
            for stream in (False, True)
        ]
        other_seed = pool.submit(respond, granite, **RESPONSES, **asked | {"seed": 8})
    response, response_events, whole, events = (each.result() for each in crowd)

    [choice] = chat["choices"]
    text, tokens = choice["message"]["content"], choice["logprobs"]["content"]
    assert len(tokens) == 10
    assert response["output"][0]["content"][0]["logprobs"] == tokens
    assert [
        entry for each in response_events if "delta" in each for entry in each["logprobs"]
    ] == tokens
    assert text == text_of(response) == deltas(response_events) == whole["content"][0]["text"]
    assert text == "".join(each.get("delta", {}).get("text", "") for each in events)
    assert text != text_of(other_seed.result())
    usage = whole["usage"]
    read = usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]
    assert read == (response["usage"]["input_tokens"], 10) == (chat["usage"]["prompt_tokens"], 10)
    assert (whole["stop_reason"], response["status"]) == ("max_tokens", "incomplete")
