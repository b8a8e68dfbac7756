"""Bad requests, each answered in the shape of its own API."""

import json
import sys

import anthropic
import pytest

from support.gateway import Gateway
from tests.gateway.apis.shapes import check_message_events, check_response_events, named_events
from tests.gateway.shapes import check, check_error

HI = [{"role": "user", "content": "Hi"}]
PREDICATE = {"type": "predicate", "instructions": "Is it?"}
GOOD = {
    "/v1/responses": {"input": "Hi"},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HI},
    "/v1/decisions": {"input": "Hi", "questions": [PREDICATE]},
    "/tokenize": {"messages": HI},
    "/detokenize": {"tokens": [1]},
}
SEARCH = {"type": "web_search_20250305", "name": "search"}


def refusal(gateway, path, body):
    """Its status and its message."""
    if isinstance(body, dict):
        body = json.dumps({"model": "standin"} | GOOD[path] | body)
    answer = gateway.http.post(path, content=body)
    assert answer.status_code != 200
    if path.startswith("/v1/messages"):
        error = check(anthropic.types.ErrorResponse, answer.json())["error"]
    else:
        error = check_error(answer)
    return answer.status_code, error["message"]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("path", GOOD)
def test_a_malformed_oversize_or_deep_body_gets_its_apis_own_error(gateway, path):
    field = next(iter(GOOD[path]))
    for body, status, cause in [
        (b"", 400, "not valid JSON"),
        (b'{"model": "\xff"}', 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b"[" * 100_000, 400, "not valid JSON"),
        ({field: nested(500)}, 400, f'"{field}" nests more than 64 deep'),
        ({field: ["\ud83d"]}, 400, f'"{field}" has a lone surrogate'),
        ({field: [float("nan")]}, 400, f'"{field}" has a number that is not finite'),
        ({field: 5}, 400, f'"{field}"'),
        ({field: [[5]]}, 400, f'"{field}"'),
        ({"\ud83d": 1}, 400, "key"),
        ({"model": "typo"}, 404, "served now: standin"),
        ({field: [[]] * 250_001}, 413, "over 250,000 opening brackets"),
        ((b" " * 2**20 for _ in range(9)), 413, "over the limit of 8,388,608 bytes"),
    ]:
        found, message = refusal(gateway, path, body)
        assert (found, cause in message) == (status, True), message


def user(*parts):
    return [{"role": "user", "content": [*parts]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("responses", {"input": None}, '"input" is required'),
        ("responses", {"input": user({"type": "input_image"})}, "send it as a data: URL"),
        ("responses", {"input": [{"type": "web_search_call"}]}, '"input"[0] must be of the type'),
        (
            "responses",
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "no earlier call",
        ),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "cannot run"),
        ("responses", {"tool_choice": {"type": "file_search"}}, "'file_search', which this"),
        ("responses", {"tools": [{"type": "custom", "name": "f"}]}, "make it a function"),
        ("responses", {"tools": [{"type": "function", "function": {}}]}, '"tools"[0] must be'),
        ("responses", {"metadata": dict.fromkeys(map(str, range(99)), "")}, "at most 16"),
        ("responses", {"conversation": "a"}, 'use "previous_response_id"'),
        ("responses", {"max_tokens": 1}, 'use "max_output_tokens"'),
        ("responses", {"temprature": 1}, 'did you mean "temperature"?'),
        ("responses", {"truncation": "auto"}, "truncate_prompt_tokens"),
        ("responses", {"background": True, "store": False}, 'needs "store"'),
        ("responses", {"text": {"format": {"type": "json_object"}}, "regex": "a"}, '"text" cannot'),
        ("messages", {"max_tokens": None}, '"max_tokens" is required'),
        ("messages", {"messages": user({"type": "image"})}, "is not of the type base64"),
        ("messages", {"messages": user({"type": "tool_use"})}, "the role assistant"),
        ("messages", {"system": 5}, '"system" needs text'),
        ("messages", {"tools": [{"name": "f"}]}, '"input_schema"'),
        ("messages", {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "cannot run"),
        (
            "messages",
            {"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "search"}},
            "cannot run",
        ),
        ("messages", {"mcp_servers": [{}]}, "in the client"),
        ("decisions", {"questions": [PREDICATE] * 401}, "at most 400"),
        (
            "decisions",
            {"questions": [PREDICATE | {"type": "choice", "choices": [{"value": "a"}] * 2}]},
            "all different",
        ),
        ("decisions", {"temperature": 0}, '"temperature" is not supported'),
    ],
)
def test_a_refusal_names_the_parameter_and_what_to_do(gateway, path, body, words):
    status, message = refusal(gateway, f"/v1/{path}", body)
    assert (status, words in message) == (400, True), message


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_is_told_in_each_apis_words(tiny, stream):
    asked = {"model": "tiny", "stream": stream}
    messages = [{"role": "user", "content": "word " * 3000}]
    answer = tiny.http.post("/v1/responses", json=asked | {"input": messages})
    assert (answer.status_code, check_error(answer)["code"]) == (400, "context_length_exceeded")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        tiny.anthropic.messages.create(**asked, messages=messages, max_tokens=1)


def test_a_404_blames_the_base_url_only_if_it_is_to_blame(gateway):
    def message(path):
        return check_error(gateway.http.post(path))["message"]

    assert "base URL, since there is /v1/responses" in message("/responses")
    assert "base URL" not in message("/v1/audio/speech")
    client = gateway.anthropic.with_options(base_url=f"{gateway.url}/v1")
    with pytest.raises(anthropic.NotFoundError, match="since there is /v1/messages") as failure:
        client.messages.create(model="standin", messages=HI, max_tokens=1)
    assert failure.value.body["error"]["type"] == "not_found_error"


def test_anthropics_client_sends_the_key_and_hears_pings_and_a_late_error(server, tmp_path):
    hurry = "from tokenspool.producer.gateway import transport; transport.HEARTBEAT_SECONDS = 0.05"
    command = (
        sys.executable,
        "-c",
        f"{hurry}; from tokenspool.__main__ import main; main()",
        "serve",
    )
    settings = {"redis": server.url, "api_key": "sesame", "expect_model": "m"}
    with Gateway(tmp_path, command=command, **settings) as gateway:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error") as failure:
            gateway.anthropic.messages.count_tokens(model="m", messages=HI)
        assert failure.value.request_id

        def events(path):
            body = GOOD[path] | {"model": "m", "stream": True, "expires": 0.2}
            answer = gateway.http.post(path, json=body, headers={"x-api-key": "sesame"})
            return [*named_events(answer.iter_lines())]

        *pings, error = events("/v1/messages")
        assert {each["type"] for each in pings} == {"ping"}
        assert check_message_events([error])[0]["error"]["type"] == "overloaded_error"
        created, failed = check_response_events(events("/v1/responses"))
        assert (created["type"], failed["response"]["error"]["code"]) == (
            "response.created",
            "expired",
        )
