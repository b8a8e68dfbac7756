"""Tools and thinking through the gateway: a model that really calls tools, and one that thinks."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from support.gateway import Gateway
from support.replies import tool
from tests.gateway.test_batch import line, run
from tokenspool import Client, Job

QUESTION = {"role": "user", "content": "What is the weather in Boston?"}
WEATHER = tool("get_weather", city={"type": "string"})
ASKED = {"model": "m", "tools": [WEATHER], "temperature": 0, "max_tokens": 60}
THOUGHT = {"model": "thinker", "messages": [QUESTION], "seed": 1, "max_tokens": 12}


class Forecast(BaseModel):
    """Get the weather in a city."""

    city: str


def answering(message):
    [call] = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Boston"}
    return [QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "17 C, sunny"}]


def test_the_openai_client_makes_a_round_trip_whole_and_with_its_streaming_helper(granite):
    completions = granite.openai.chat.completions

    def ask(messages):
        [whole] = completions.create(messages=messages, **ASKED).choices
        with completions.stream(messages=messages, **ASKED | {"tools": [strict]}) as stream:
            [streamed] = stream.get_final_completion().choices
        assert streamed.finish_reason == whole.finish_reason
        return whole, streamed

    strict = openai.pydantic_function_tool(Forecast, name="get_weather")
    calling, streamed = ask([QUESTION])
    assert (calling.finish_reason, calling.message.content) == ("tool_calls", None)
    assert streamed.message.tool_calls[0].function.parsed_arguments == Forecast(city="Boston")
    for choice in ask(answering(streamed.message)):
        assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
        assert "17" in choice.message.content


def test_pydantic_ai_runs_an_agent_unchanged(granite):
    provider = OpenAIProvider(base_url=f"{granite.url}/v1", api_key="unused")
    agent = Agent(OpenAIChatModel("m", provider=provider), model_settings={"temperature": 0})
    cities = []

    @agent.tool_plain
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return "17 C, sunny"

    assert "17" in agent.run_sync(QUESTION["content"]).output
    assert cities == ["Boston"]


def test_a_native_job_streams_its_call_as_data_and_goes_on_from_its_message(stack):
    fields = {name: value for name, value in ASKED.items() if name != "model"}
    with Client(stack.url, "m") as client:
        handle = client.submit(Job(messages=[QUESTION], **fields, include=["tool_call_deltas"]))
        opening, *later = [chunk for chunk in handle.stream() if chunk.tool_call_deltas]
        first = handle.result()
        [call] = first.tool_calls
        assert (first.text, first.finish_reason, call.name) == ("", "stop", "get_weather")
        assert (opening.tool_call_deltas[0].id, opening.tool_calls, later > []) == (
            call.id,
            None,
            True,
        )
        assert "".join(each.arguments for each in first.tool_call_deltas) == call.arguments
        answer = {"role": "tool", "tool_call_id": call.id, "content": "17 C, sunny"}
        last = client.submit(Job(messages=[QUESTION, first.message, answer], **fields)).result()
    assert ("17" in last.text, last.tool_calls) == (True, [])


def test_a_batch_file_may_have_tools(stack, tmp_path):
    lines = [line("a", "/v1/chat/completions", messages=[QUESTION], **ASKED)]
    status, [answer] = run(tmp_path, stack, lines)
    [choice] = ChatCompletion.model_validate(answer["response"]["body"]).choices
    assert (status, choice.finish_reason) == (0, "tool_calls")
    assert answering(choice.message)


def test_tools_for_a_model_whose_calls_we_cannot_read_are_refused(tiny):
    with pytest.raises(openai.BadRequestError, match="--response-template"):
        tiny.openai.chat.completions.create(messages=[QUESTION], **ASKED | {"model": "tiny"})


def test_thinking_is_reported_only_for_a_request_or_a_gateway_that_asks(thinker, tmp_path):
    create = thinker.openai.chat.completions.create
    plain = create(**THOUGHT)
    assert not hasattr(plain.choices[0].message, "reasoning_content")
    with Gateway(tmp_path, redis=thinker.redis_url, reasoning=True) as always:
        answers = [always.openai.chat.completions.create(**THOUGHT)]
    answers += create(**THOUGHT, extra_body={"reasoning": True}), create(**THOUGHT, tools=[WEATHER])
    for answer in answers:
        assert answer.usage.completion_tokens_details.reasoning_tokens == 12
        assert answer.choices[0].message.content == ""
        assert answer.choices[0].message.reasoning_content
    assert plain.choices[0].message.content == ""


def test_a_budget_ends_the_thinking_whole_and_streamed(thinker):
    create = thinker.openai.chat.completions.create
    asked = THOUGHT | {"extra_body": {"reasoning_budget": 4}}
    whole = create(**asked)
    deltas = [event.choices[0].delta.model_dump() for event in create(**asked, stream=True)]
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4
    for key in "reasoning_content", "content":
        assert (
            getattr(whole.choices[0].message, key) == "".join(d.get(key) or "" for d in deltas) > ""
        )

    unthinking = create(**THOUGHT, reasoning_effort="none")
    assert unthinking.usage.completion_tokens_details.reasoning_tokens == 0
    assert unthinking.choices[0].message.content


def test_a_required_call_keeps_a_character_that_the_model_writes_as_an_escape(stack):
    record = tool("record", value={"type": "number"}, unit={"type": "string"})
    job = Job(
        messages=[{"role": "user", "content": "Record 12 m³."}],
        tools=[record],
        tool_choice="required",
        temperature=0,
        max_tokens=60,
    )
    with Client(stack.url, "m") as client:
        [call] = client.submit(job).result().tool_calls
    assert json.loads(call.arguments) == {"value": 12, "unit": "m³"}


def test_a_model_with_tools_and_a_response_format_is_told_the_schema_and_answers(granite):
    call = {"id": "a", "type": "function"}
    call["function"] = {"name": "get_weather", "arguments": '{"city": "Boston"}'}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "12 degrees"})
    schema = tool("", celsius={"type": "integer"})["function"]["parameters"]
    format = {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema}}
    answer = granite.openai.chat.completions.create(
        **ASKED, messages=messages, response_format=format
    )
    assert json.loads(answer.choices[0].message.content) == {"celsius": 12}
