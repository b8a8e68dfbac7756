"""Stored and background responses, on the stand-in engine, whose text a seed decides."""

import contextlib

import httpx
import openai
import pytest
from openai.types.responses import ResponseErrorEvent, ResponseItemList

from support import batches, standin
from support.gateway import Gateway
from support.stack import DURABLE, SHORT_LEASE, RedisServer, Worker, wait_until
from tests.gateway.apis.shapes import (
    check_response,
    check_response_events,
    deltas,
    named_events,
    respond,
    text_of,
)
from tests.gateway.shapes import check, check_error
from tests.gateway.test_batch import run

SHORT = {"model": "standin", "input": "Hi", "seed": 1, "max_output_tokens": 3}
ENDLESS = SHORT | {"max_output_tokens": 10**6, "background": True}


def refusal(answer):
    return answer.status_code, check_error(answer)["code"]


def post(gateway, **body):
    return gateway.http.post("/v1/responses", json=SHORT | body)


def retrieve(gateway, id):
    return check_response(gateway.http.get(f"/v1/responses/{id}").json())


def follow(gateway, id, after=None):
    query = {"stream": True} | ({} if after is None else {"starting_after": after})
    with gateway.http.stream("GET", f"/v1/responses/{id}", params=query) as answer:
        assert answer.status_code == 200
        yield from named_events(answer.iter_lines())


def standin_worker(server, **settings):
    return Worker(server, "standin", command=standin.COMMAND, lease=SHORT_LEASE, **settings)


def test_a_background_response_is_read_through_a_dead_gateway_worker_and_redis(tmp_path):
    tokens, events = 400, []
    with (
        RedisServer(tmp_path, *DURABLE) as server,
        standin_worker(server, step_seconds=0.01) as worker,
        standin_worker(server, step_seconds=0.01) as other_worker,
        Gateway(tmp_path, redis=server.url) as first,
        Gateway(tmp_path, redis=server.url) as second,
    ):
        body = ENDLESS | {"max_output_tokens": tokens, "stream": True}
        with (
            contextlib.suppress(httpx.TransportError),
            first.http.stream("POST", "/v1/responses", json=body) as answer,
        ):
            for event in named_events(answer.iter_lines()):
                events.append(event)
                if len(events) == 20:
                    first.stop()
        id, responses = events[0]["response"]["id"], second.openai.responses
        faults = 0
        for event in responses.retrieve(id, stream=True, starting_after=len(events) - 1):
            events.append(event.to_dict())
            if len(events) in (100, 200):  # Each fault must meet a job that is still running.
                faults += retrieve(second, id)["status"] == "in_progress"
            if len(events) == 100:
                holds = worker.wait_until(
                    lambda: [w for w in (worker, other_worker) if w.presence().running]
                )
                holds[0].stop()
            elif len(events) == 200:
                server.stop()
                server.start()
        assert faults == 2
        assert deltas(check_response_events(events)) == standin.text(1, tokens)
        assert text_of(retrieve(second, id)) == standin.text(1, tokens)

        assert not server.redis.keys("tokenspool:job:*")
        with Gateway(tmp_path, redis=server.url) as third:
            assert [*follow(third, id)] == events
            assert [*follow(third, id, after=len(events) - 1)] == []
            with third.openai.responses.stream(response_id=id, starting_after=50) as stream:
                assert [each.sequence_number for each in stream] == [*range(51, len(events))]


def test_a_replay_has_the_thinking_the_logprobs_and_the_ending_that_a_worker_made(thinker):
    asked = {"model": "thinker", "input": "Hi", "seed": 1, "reasoning_budget": 3, "top_logprobs": 1}
    asked |= {"regex": "[a-z]{3} é🦜"}
    events = respond(thinker, **asked, background=True, stream=True)
    response = events[-1]["response"]
    assert [*follow(thinker, response["id"])] == events
    [thought, message], [_, whole] = response["output"], respond(thinker, **asked)["output"]
    assert (thought["type"], response["status"]) == ("reasoning", "completed")
    assert message["content"] == whole["content"]
    scored = [entry["bytes"] for entry in message["content"][0]["logprobs"]]
    assert b"".join(map(bytes, scored)).decode() == text_of(response)


def test_a_response_that_ends_with_no_gateway_up_outlasts_its_jobs_retention(server, tmp_path):
    with Gateway(tmp_path, redis=server.url, expect_model="standin") as gateway:
        queued = respond(gateway, **SHORT, background=True)
        assert retrieve(gateway, queued["id"]) == queued
    with standin_worker(server, retention=1):
        wait_until(lambda: server.redis.hget(f"tokenspool:job:{queued['id']}", "state") == b"done")
        assert server.redis.ttl(f"tokenspool:stream:{queued['id']}") == -1
    with Gateway(tmp_path, redis=server.url) as gateway:
        wait_until(lambda: not server.redis.xlen("tokenspool:done:tokenspool-responses"))
        assert not server.redis.keys("tokenspool:job:*")
        assert text_of(retrieve(gateway, queued["id"])) == standin.text(1, 3)


def test_a_background_response_can_be_cancelled_or_deleted_as_it_runs(gateway, standin_stack):
    responses = gateway.openai.responses
    cancelled, deleted = (respond(gateway, **ENDLESS)["id"] for _ in range(2))
    assert "has not ended" in post(gateway, previous_response_id=cancelled).text
    streams = [follow(gateway, id, after=5) for id in (cancelled, deleted)]
    begun = [next(stream) for stream in streams]
    assert responses.cancel(cancelled).status == responses.cancel(cancelled).status == "cancelled"
    events = check_response_events([begun[0], *streams[0]], first=6)
    assert events[-1]["response"] == retrieve(gateway, cancelled)
    assert events[-1]["response"]["output"][0]["status"] == "incomplete"

    responses.delete(deleted)
    *_, error = streams[1]
    assert ResponseErrorEvent.model_validate(error).code == "response_not_found"
    assert not standin_stack.redis.keys(f"tokenspool:*{deleted}")


def test_a_background_response_whose_job_redis_lost_has_failed(gateway, standin_stack):
    id = respond(gateway, **ENDLESS)["id"]
    next(follow(gateway, id, after=5))
    standin_stack.redis.delete(f"tokenspool:job:{id}", f"tokenspool:stream:{id}")
    assert retrieve(gateway, id)["error"]["code"] == "job_lost"
    assert [each["type"] for each in follow(gateway, id)][-1] == "response.failed"
    resumed = gateway.http.get(f"/v1/responses/{id}?stream=true&starting_after=6")
    assert refusal(resumed) == (409, "output_changed")


def test_a_conversation_is_its_stored_turns_without_their_instructions(tiny):
    def tokens(**body):
        return tiny.openai.responses.input_tokens.count(model="tiny", **body).input_tokens

    asked = {"model": "tiny", "seed": 1, "max_output_tokens": 4}
    first = respond(tiny, **asked, input="One", instructions="Be brief, and be kind.")
    *_, end = respond(tiny, **asked, input="Two", previous_response_id=first["id"], stream=True)
    second = end["response"]
    assert (retrieve(tiny, first["id"]), retrieve(tiny, second["id"])) == (first, second)
    texts = "One", text_of(first), "Two", text_of(second), "Three"
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    chat = tiny.openai.chat.completions.create(
        model="tiny", messages=messages, seed=1, max_tokens=4
    )

    referring = [*messages[:3], {"id": second["output"][0]["id"]}, messages[4]]
    for body in {"input": "Three", "previous_response_id": second["id"]}, {"input": referring}:
        assert text_of(respond(tiny, **asked, **body)) == chat.choices[0].message.content
        assert tokens(**body) == chat.usage.prompt_tokens

    assert "twice" in post(tiny, model="tiny", input=referring * 2).text
    tiny.openai.responses.delete(first["id"])
    broken = post(tiny, model="tiny", previous_response_id=second["id"])
    assert (refusal(broken), first["id"] in broken.text) == (
        (400, "previous_response_not_found"),
        True,
    )
    gone = post(tiny, model="tiny", input=[{"id": first["output"][0]["id"]}])
    assert refusal(gone) == (404, "item_not_found")


def test_input_items_are_listed_in_pages(gateway):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    input = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}, call]
    input.append({"type": "function_call_output", "call_id": "a", "output": "1"})
    id = respond(gateway, **SHORT | {"input": input})["id"]
    page = check(ResponseItemList, gateway.http.get(f"/v1/responses/{id}/input_items").json())
    listed = gateway.openai.responses.input_items.list(id, limit=3, order="asc")
    assert [each.to_dict() for each in listed] == page["data"][::-1]
    assert [each["type"] for each in page["data"][:2]] == ["function_call_output", "function_call"]


def test_what_was_not_stored_or_not_in_the_background_says_so(gateway, standin_stack):
    unstored, stored = respond(gateway, **SHORT, store=False)["id"], respond(gateway, **SHORT)["id"]
    assert not standin_stack.redis.keys(f"*{unstored}*")
    for call in "retrieve", "cancel", "delete":
        with pytest.raises(openai.NotFoundError, match="never stored"):
            getattr(gateway.openai.responses, call)(unstored)
    with pytest.raises(openai.BadRequestError, match="background"):
        gateway.openai.responses.cancel(stored)
    standin_stack.redis.hset(f"tokenspool:response:{stored}", "format", 2)
    assert refusal(gateway.http.get(f"/v1/responses/{stored}")) == (404, "response_not_found")


def test_storage_has_a_limit_and_a_retention_that_a_later_turn_renews(server, tmp_path):
    limits = {"max_response_bytes": 10_000, "response_retention": 2}
    server.redis.set("ballast", bytes(2**24))  # So that a share of its memory is room for a job.
    with standin_worker(server), Gateway(tmp_path, redis=server.url, **limits) as gateway:
        first = respond(gateway, **SHORT)["id"]
        last = respond(gateway, **SHORT | {"input": "x" * 10_000}, previous_response_id=first)["id"]
        expiries = {server.redis.pexpiretime(f"tokenspool:response:{id}") for id in (first, last)}
        assert len(expiries) == 1
        assert refusal(post(gateway)) == (413, "storage_full")
        assert post(gateway, store=False).status_code == 200
        wait_until(lambda: not server.redis.keys("tokenspool:response*"))
        assert post(gateway).status_code == 200

        server.redis.config_set("maxmemory", int(server.redis.info()["used_memory"] / 0.82))
        assert "80% of its maxmemory" in post(gateway).text
        assert post(gateway, store=False).status_code == 200


def test_a_stored_conversation_past_the_limit_of_a_job_is_refused_unread(gateway, standin_stack):
    id = respond(gateway, **SHORT)["id"]
    standin_stack.redis.hset(f"tokenspool:response:{id}", "input", "x" * 2**23)
    assert refusal(post(gateway, previous_response_id=id)) == (400, "context_length_exceeded")
    gateway.openai.responses.delete(id)


def test_a_batch_and_a_run_take_lines_for_responses(gateway, standin_stack, tmp_path):
    lines = [batches.line("a", "/v1/responses", **SHORT)]
    lines.append(batches.line("b", "/v1/responses", **SHORT, previous_response_id="resp_1"))
    batch = batches.wait_for(
        gateway, batches.create(gateway, batches.jsonl(lines), "/v1/responses")
    )
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (1, 3)
    [answer], [error] = batches.answers(gateway, batch)
    for good, bad in (answer, error), run(tmp_path, standin_stack, lines)[1]:
        assert text_of(check_response(good["response"]["body"])) == standin.text(1, 3)
        assert "previous_response_id" in bad["error"]["message"]
