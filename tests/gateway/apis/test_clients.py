"""Today's agent clients, unchanged, each running a turn with a tool on Granite's real weights.

They set the temperature to 0, so that a model this small passes every time.
"""

import asyncio
import json
import subprocess
from pathlib import Path

import agents
import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.gateway.apis.shapes import (
    check_message,
    check_message_events,
    check_response,
    check_response_events,
    deltas,
    respond,
)

QUESTION = "What is the weather in Boston?"
SUNNY = "17 C, sunny"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city."}
FUNCTION = {"type": "function", **WEATHER, "parameters": CITY}
GREEDY = {"model": "m", "temperature": 0}


class Forecast(BaseModel):
    celsius: int


def run_agent(granite, make_agent, streamed):
    """Returns the run's result, and the cities whose weather was asked for."""
    cities = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return SUNNY

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="unused") as client:
            config = agents.RunConfig(
                model="m",
                model_provider=agents.OpenAIProvider(openai_client=client),
                model_settings=agents.ModelSettings(temperature=0),
            )
            if not streamed:
                return await agents.Runner.run(make_agent(get_weather), QUESTION, run_config=config)
            result = agents.Runner.run_streamed(
                make_agent(get_weather), QUESTION, run_config=config
            )
            async for event in result.stream_events():
                if event.type == "raw_response_event":
                    check_response_events([event.data.to_dict()], event.data.sequence_number)
            return result

    agents.set_tracing_disabled(True)
    return asyncio.run(run()), cities


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_calls_a_tool(granite, streamed):
    result, cities = run_agent(granite, lambda tool: agents.Agent("a", tools=[tool]), streamed)
    assert (cities, "17" in result.final_output) == (["Boston"], True)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_hands_off_to_an_agent_with_an_output_type(granite, streamed):
    def triage(tool):
        expert = agents.Agent("weather", tools=[tool], output_type=Forecast)
        expert.handoff_description = WEATHER["description"]
        # Left to itself, this model takes the handoff's result for the weather's.
        expert.model_settings = agents.ModelSettings(tool_choice="required")
        return agents.Agent("triage", handoffs=[expert])

    result, cities = run_agent(granite, triage, streamed)
    assert (result.last_agent.name, cities) == ("weather", ["Boston"])
    assert result.final_output == Forecast(celsius=17)


def test_the_openai_packages_helpers_run_a_stored_turn_whole_and_streamed(granite):
    responses, asked = granite.openai.responses, GREEDY | {"tools": [FUNCTION]}

    def ask(**more):
        whole = responses.create(**asked, **more)
        with responses.stream(**asked, **more) as stream:
            events = [event.to_dict(warnings=False) for event in stream]
            streamed = stream.get_final_response()
        assert streamed.output_text == whole.output_text == deltas(events)
        check_response(whole.to_dict())
        return streamed, check_response_events(events)

    calling, events = ask(input=QUESTION)
    [call] = calling.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Boston"})
    assert deltas(events, "function_call_arguments") == call.arguments
    assert sum(each["type"].endswith("arguments.delta") for each in events) > 3
    output = {"type": "function_call_output", "call_id": call.call_id, "output": SUNNY}
    answer, _ = ask(input=[output], previous_response_id=calling.id)
    assert "17" in answer.output_text

    parsed = responses.parse(**GREEDY, input="It is 17 C.", text_format=Forecast)
    assert parsed.output_parsed == Forecast(celsius=17)


def test_the_anthropic_package_runs_a_turn_whole_and_streamed(granite):
    messages, conversation = granite.anthropic.messages, [{"role": "user", "content": QUESTION}]
    prompt = {"model": "m", "messages": conversation, "tools": [WEATHER | {"input_schema": CITY}]}
    asked = prompt | {"max_tokens": 60, "extra_body": {"temperature": 0}}

    def ask():
        whole = messages.create(**asked)
        with messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
        blocks = check_message(whole.to_dict())["content"]
        assert [block.to_dict(exclude_none=True) for block in streamed.content] == blocks
        assert streamed.stop_reason == whole.stop_reason
        read = streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens
        assert read == messages.count_tokens(**prompt).input_tokens
        return streamed

    calling = ask()
    [call] = calling.content
    assert (calling.stop_reason, call.input) == ("tool_use", {"city": "Boston"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": SUNNY}
    conversation.append({"role": "assistant", "content": calling.content})
    conversation.append({"role": "user", "content": [result]})
    answer = ask()
    assert (answer.stop_reason, "17" in answer.content[0].text) == ("end_turn", True)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_goes_on_without_the_thread_that_it_asks_for(granite, stream):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return SUNNY if city == "Boston" else "unknown"

    runner = granite.anthropic.beta.messages.tool_runner(
        model="m",
        messages=[{"role": "user", "content": QUESTION}],
        tools=[get_weather],
        max_tokens=60,
        extra_body={"temperature": 0},
        stream=stream,
    )
    assert "17" in runner.until_done().content[0].text


def test_vercels_ai_sdk_runs_a_turn_whole_and_streamed(granite):
    folder = Path(__file__).with_name("vercel")
    if not (folder / "node_modules").exists():
        subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=folder, check=True)
    printed = subprocess.check_output(["node", folder / "turn.js", granite.url, "m"], timeout=300)
    outcomes = json.loads(printed)
    assert outcomes.keys() == {"whole", "streamed", "anthropic"}
    for outcome in outcomes.values():
        assert (outcome["cities"], "17" in outcome["text"]) == (["Boston"], True)


def test_a_call_that_runs_out_of_tokens_is_never_offered_as_whole(granite):
    response = respond(granite, **GREEDY, input=QUESTION, tools=[FUNCTION], max_output_tokens=15)
    [call] = response["output"]
    assert (response["status"], call["status"]) == ("incomplete", "incomplete")
    assert '{"city": "Boston'.startswith(call["arguments"])

    stream = granite.anthropic.messages.create(
        model="m",
        messages=[{"role": "user", "content": QUESTION}],
        tools=[WEATHER | {"input_schema": CITY}],
        max_tokens=15,
        extra_body={"temperature": 0},
        stream=True,
    )
    events = check_message_events([each.to_dict() for each in stream])
    assert events[1]["content_block"]["name"] == "get_weather"
    assert "content_block_stop" not in [each["type"] for each in events]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"
