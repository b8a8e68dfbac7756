"""Each API's answer to replies that a test has scripted, through the real text layer."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.replies import FAMILIES, hermes, tokenizer_of
from tests.gateway.apis.shapes import (
    check_message,
    check_message_events,
    check_response,
    check_response_events,
    deltas,
)
from tests.replies.scripted import QUESTION, chunks_for, ids_of, planner_of
from tokenspool import Chunk, InvalidJob
from tokenspool.producer.anthropic.builder import MessageBuilder
from tokenspool.producer.anthropic.request import MessagesRequest
from tokenspool.producer.openai.chat import ChatRequest, ChatResponse
from tokenspool.producer.openai.logprobs import text_logprobs
from tokenspool.producer.openai.responses.builder import ResponseBuilder
from tokenspool.producer.openai.responses.items import as_messages, read_items
from tokenspool.producer.openai.responses.request import ResponsesRequest
from tokenspool.schemas.chunk import fold
from tokenspool.schemas.codec import job_fields

RM = {"type": "function", "name": "rm"}
CALLS = [("rm", {"path": "/tmp/é 🦜"}), ("rm", {})]
REPLY = FAMILIES["hermes"].write("Let me  think.", "So 日本語 it is:", CALLS) + "\nDone, at last."
MALFORMED = '<tool_call>\n{"name": "rm", "arguments": {"path": "/"}\n</tool_call>'
ANTHROPIC = {"messages": QUESTION, "max_tokens": 99, "tools": [{"name": "rm", "input_schema": {}}]}
THINKING = {"thinking": {"type": "adaptive"}}


def chunks_of(request, reply, cuts=range(999)):
    ids = ids_of("hermes", reply)
    return chunks_for(planner_of("hermes"), ids, job_fields(request.jobs[0]), cuts)


def streamed(builder, chunks):
    events = []
    try:
        for chunk in chunks:
            events += builder.events(0, Chunk(**chunk))
    except InvalidJob as error:
        return [*events, *builder.failure_events(error)]
    return [*events, *builder.last_events()]


def responses_request(**body):
    body = ResponsesRequest.read({"model": "m", "input": "Well?", "tools": [RM]} | body)
    return body.translate_items(read_items(body.input))


def messages_request(**body):
    return MessagesRequest.read({"model": "m"} | ANTHROPIC | body).translate()


def test_a_responses_items_are_in_the_order_of_their_writing_and_make_the_same_turn_again():
    request = responses_request()
    builder, chunks = ResponseBuilder.for_request(request), chunks_of(request, REPLY)
    events = check_response_events(streamed(builder, chunks))
    output = events[-1]["response"]["output"]
    kinds = ["reasoning", "message", "function_call", "function_call", "message"]
    assert [item["type"] for item in output] == kinds
    assert [each["item"] for each in events if each["type"].endswith("item.done")] == output
    assert deltas(events, "reasoning_text") == "Let me  think."
    result = fold("job", chunks)
    assert ResponseBuilder(builder.opening).body([result])["output"] == output
    assert as_messages(read_items(output)) == [result.message]


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(cuts=st.sets(st.integers(1, 80)))
def test_a_background_responses_events_are_the_same_wherever_its_chunks_were_cut(cuts):
    request = responses_request(background=True, seed=1)
    opening = ResponseBuilder.for_request(request).opening

    def events(cuts):
        *body, last = streamed(ResponseBuilder(opening), chunks_of(request, REPLY, cuts))
        return body, last["response"] | {"completed_at": None}

    assert events(cuts) == events(())
    assert deltas(check_response_events(events(cuts)[0])) == "So 日本語 it is:\nDone, at last."


def test_a_namespaces_function_is_called_by_its_own_name_and_hosted_tools_are_left_out():
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "files", "tools": [RM]}]
    request = responses_request(tools=tools)
    assert request.jobs[0].tools == [{"type": "function", "function": {"name": "files.rm"}}]
    result = fold("job", chunks_of(request, hermes([("files.rm", {})])))
    [call] = check_response(ResponseBuilder.for_request(request).body([result]))["output"]
    assert (call["namespace"], call["name"]) == ("files", "rm")
    assert as_messages(read_items([call])) == [
        {"role": "assistant", "tool_calls": result.message["tool_calls"]}
    ]


def test_a_messages_blocks_are_the_same_whole_and_streamed():
    reply = FAMILIES["hermes"].write("Hm.", "So:", CALLS)
    request = messages_request(**THINKING)
    whole = check_message(MessageBuilder(request).body([fold("job", chunks_of(request, reply))]))
    request = messages_request(**THINKING, stream=True)
    events = check_message_events(streamed(MessageBuilder(request), chunks_of(request, reply)))
    blocks = [each["content_block"] for each in events if each["type"] == "content_block_start"]
    for each in (each for each in events if each["type"] == "content_block_delta"):
        [(key, piece)] = [pair for pair in each["delta"].items() if pair[0] != "type"]
        blocks[each["index"]][key] = blocks[each["index"]].get(key, "") + piece
    for block in blocks[2:]:
        block["input"] = json.loads(block.pop("partial_json"))
    assert blocks == whole["content"]
    assert [block.get("thinking") or block.get("text") or block["input"] for block in blocks] == [
        *("Hm.", "So:"),
        *(arguments for _, arguments in CALLS),
    ]
    assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "tool_use"


@pytest.mark.parametrize("thinking", [None, {"type": "adaptive", "display": "omitted"}])
def test_a_message_shows_no_thinking_unless_it_is_asked_for_and_names_its_stop_sequence(thinking):
    request = messages_request(thinking=thinking, stop_sequences=["x", "wo"])
    result = fold("job", chunks_of(request, "<think>Hm</think>One two"))
    message = check_message(MessageBuilder(request).body([result]))
    assert message["content"] == [{"type": "text", "text": "One t"}]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "wo")


def test_a_malformed_call_is_offered_as_whole_on_no_api():
    request = responses_request(stream=True)
    chunks = chunks_of(request, MALFORMED)
    events = check_response_events(streamed(ResponseBuilder.for_request(request), chunks))
    [call] = events[-1]["response"]["output"]
    assert (call["status"], call["arguments"]) == ("incomplete", '{"path": "/"')
    assert not any(each["type"].endswith("arguments.done") for each in events)
    assert as_messages(read_items([call])) == []

    request = messages_request(stream=True)
    events = check_message_events(streamed(MessageBuilder(request), chunks_of(request, MALFORMED)))
    assert "malformed call of rm" in events[-1]["error"]["message"]
    assert not any(each["type"].endswith("_stop") for each in events)

    body = {"model": "m", "messages": QUESTION, "tools": request.jobs[0].tools, "stream": True}
    request = ChatRequest.read(body).translate()
    choices = [
        e["choices"][0] for e in streamed(ChatResponse(request), chunks_of(request, MALFORMED))
    ]
    calls = [call for each in choices for call in each["delta"].get("tool_calls", ())]
    assert "".join(call["function"]["arguments"] for call in calls) == '{"path": "/"'
    assert choices[-1]["finish_reason"] == "stop"


def test_a_texts_logprobs_are_of_its_own_tokens_and_not_of_the_thinking_or_the_markers():
    tokenizer = tokenizer_of("hermes")
    ids = ids_of("hermes", "<think>think so</think>\n\nthink")
    pieces = [tokenizer.decode(id).encode() for id in ids]
    scores = [-float(index) for index in range(len(ids))]
    chunk = Chunk(reasoning="think so", text="think", pieces=pieces, logprobs=scores)
    [entry] = text_logprobs(chunk, chunk.text)
    assert (entry["token"], entry["logprob"]) == ("think", scores[-2])
