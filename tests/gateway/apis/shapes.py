"""Checks of Responses and Messages against their owners' types. The clients validate nothing."""

import anthropic.types
import openresponses_types.types as open_responses
from openai.types import responses
from pydantic import TypeAdapter

from support.gateway import strict_json
from tests.gateway.shapes import check

MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
RESPONSE_EVENTS = {
    name: kind
    for kind in responses.ResponseStreamEvent.__origin__.__args__
    for name in kind.model_fields["type"].annotation.__args__
}


def check_response(body):
    """Against both OpenAI's types and those of Open Responses, wherever each has a place for it."""
    beyond_open_responses = body["text"]["format"]["type"] == "json_schema" or any(
        tool["type"] == "namespace" for tool in body["tools"]
    )
    assert not (beyond_open_responses and body["error"])
    if not beyond_open_responses:
        open_responses.ResponseResource.model_validate(body)
    if not body["error"]:  # OpenAI's type lists only its own codes.
        responses.Response.model_validate(body, strict=True)
    return body


def check_response_events(events, first=0):
    assert [each["sequence_number"] for each in events] == [*range(first, first + len(events))]
    for event in events:
        if "response" in event and check_response(event["response"])["error"]:
            open_responses.ResponseFailedStreamingEvent.model_validate(event)
        else:
            RESPONSE_EVENTS[event["type"]].model_validate(event, strict=True)
    return events


def check_message(body):
    return check(anthropic.types.Message, body)


def check_message_events(events):
    for event in events:
        if event["type"] == "error":
            check(anthropic.types.ErrorResponse, event)
        else:
            check(type(MESSAGE_EVENT.validate_python(event)), event)
    return events


def named_events(lines):
    """The data of each server-sent event, whose name must be its type."""
    name = None
    for line in lines:
        field, _, value = line.partition(": ")
        if field == "event":
            name = value
        elif field == "data":
            data = strict_json(value)
            assert data["type"] == name
            yield data


def posted(gateway, path, **body):
    """The answer to a request that must succeed: its body, or its events."""
    answer = gateway.http.post(path, json=body)
    assert answer.status_code == 200, answer.text
    return [*named_events(answer.iter_lines())] if body.get("stream") else strict_json(answer.text)


def respond(gateway, **body):
    answer = posted(gateway, "/v1/responses", **body)
    return check_response_events(answer) if body.get("stream") else check_response(answer)


def message(gateway, **body):
    answer = posted(gateway, "/v1/messages", **body)
    return check_message_events(answer) if body.get("stream") else check_message(answer)


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for item in messages for part in item["content"])


def deltas(events, kind="output_text"):
    return "".join(each["delta"] for each in events if each["type"] == f"response.{kind}.delta")
