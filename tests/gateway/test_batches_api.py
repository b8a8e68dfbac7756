"""The routes under /v1/batches, through the official `openai` client."""

import json
import signal
import sys

import openai
import pytest
from openai.types import Batch
from openai.types.chat import ChatCompletion

from support import standin
from support.batches import answers, create, jsonl, line, text_of, upload, wait_for
from support.gateway import Gateway
from support.stack import DURABLE, RedisServer, Worker, wait_until
from tests.gateway.shapes import chat, check, check_error


def seeded(count, **body):
    """Line n is named "n", and the stand-in answers it with `standin.text(n, 2)`."""
    return [line(str(n), prompt="Hi", seed=n, max_tokens=2, **body) for n in range(count)]


def assert_each_once(output, count):
    found = sorted((int(answer["custom_id"]), text_of(answer)) for answer in output)
    assert found == [(n, standin.text(n, 2)) for n in range(count)]


def jobs_of(server, batch):
    return server.redis.keys(f"tokenspool:job:{batch.id}*")


def test_a_line_gets_the_answer_that_the_same_request_gets_by_itself(tiny):
    messages = [{"role": "user", "content": "Hi 🦜"}]
    bodies = [
        {"messages": messages, "seed": seed, "max_tokens": 4, "n": 2, "logprobs": bool(seed)}
        for seed in range(3)
    ]
    url = "/v1/chat/completions"
    content = jsonl(line(index, url, "tiny", **body) for index, body in enumerate(bodies))
    created = create(tiny, content, url, metadata={"night": "😴"})
    assert check(Batch, created.to_dict())["status"] == "validating"

    batch = wait_for(tiny, created)
    check(Batch, batch.to_dict())
    assert (batch.status, batch.model, batch.metadata) == ("completed", "tiny", {"night": "😴"})
    assert batch.created_at <= batch.in_progress_at <= batch.completed_at < batch.expires_at
    assert batch.request_counts.to_dict() == {"total": 3, "completed": 3, "failed": 0}
    assert batch in tiny.openai.batches.list(limit=1)
    assert tiny.openai.files.retrieve(batch.output_file_id).purpose == "batch_output"
    assert batch.error_file_id is None

    output = sorted(answers(tiny, batch)[0], key=lambda answer: answer["custom_id"])
    alone = [chat(tiny, "tiny", **body) for body in bodies]
    for answer, expected in zip(output, alone, strict=True):
        assert check(ChatCompletion, answer["response"]["body"])["choices"] == expected["choices"]
    assert batch.usage.total_tokens == sum(each["usage"]["total_tokens"] for each in alone)


def test_each_bad_line_is_in_the_error_file_with_its_number_and_its_cause(gateway):
    good = line("good", prompt="Hi")
    bad = [
        (b'{"custom_id": "torn", "bo', None, "not valid JSON"),
        (b"[1]", None, "not an object"),
        (b'{"custom_id": "caf\xe9"}', None, "UTF-8"),
        (b" " * (8 * 2**20 + 1) + b"{}", None, "over the limit"),
        (good | {"custom_id": float("nan")}, None, '"custom_id"'),
        (good, "good", 'line 1 has the same "custom_id"'),
        (line("url", "/v1/chat/completions", messages=[]), "url", "endpoint"),
        (line("model", model="typo", prompt="Hi"), "model", "typo"),
        (line("field", prompt="Hi", suffix="."), "field", '"suffix"'),
        (line("\ud83d", prompt="\ud83d"), "\ud83d", "surrogate"),
    ]
    batch = wait_for(gateway, create(gateway, jsonl([good, b"", *(row for row, _, _ in bad)])))
    assert batch.request_counts.to_dict() == {"total": 11, "completed": 1, "failed": 10}
    output, errors = answers(gateway, batch)
    assert [answer["custom_id"] for answer in output] == ["good"]
    for number, (answer, (_, custom_id, cause)) in enumerate(zip(errors, bad, strict=True), 3):
        assert answer["custom_id"] == custom_id
        assert answer["error"]["message"].startswith(f"line {number}: ")
        assert cause in answer["error"]["message"]
        assert 400 <= answer["response"]["status_code"] < 500


def test_a_line_that_the_worker_refuses_is_in_the_error_file(tiny):
    lines = [line(size, model="tiny", prompt=[5] * size, max_tokens=1) for size in (1, 2049)]
    [output], [error] = answers(tiny, wait_for(tiny, create(tiny, jsonl(lines))))
    assert (output["custom_id"], error["custom_id"]) == (1, 2049)
    assert error["response"]["body"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same_answers(gateway, encoding):
    content = "\r\n\r\n".join(map(json.dumps, seeded(3))).encode(encoding)
    output, errors = answers(gateway, wait_for(gateway, create(gateway, content)))
    assert_each_once(output, 3)
    assert errors == []


@pytest.mark.parametrize(
    ("content", "code", "number"),
    [
        (b"\n", "empty_file", None),
        (json.dumps(seeded(2), indent=2).encode(), "invalid_json_line", 1),
        ("{}\n\ud83d\n".encode("utf-16", "surrogatepass"), "invalid_json_line", None),
        (jsonl(seeded(2, model="gpt-4o-mini")), "model_not_found", 1),
        (b"1\n" * 50_001, "too_many_lines", None),
    ],
    ids=["empty", "an indented array", "bad UTF-16", "another model", "too long"],
)
def test_a_batch_of_which_no_line_can_run_fails_and_says_why(gateway, content, code, number):
    batch = wait_for(gateway, create(gateway, content))
    check(Batch, batch.to_dict())
    assert (batch.status, batch.output_file_id) == ("failed", None)
    assert (batch.errors.data[0].code, batch.errors.data[0].line) == (code, number)


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"input_file_id": "file-typo"}, 404, "file-typo"),
        ({"endpoint": "/v1/moderations"}, 400, "/v1/chat/completions"),
        ({"completion_window": "soon"}, 400, "24h"),
        ({"metadata": {"a": 1}}, 400, '"metadata"'),
        ({"priority": "high"}, 400, '"priority"'),
    ],
)
def test_a_bad_request_for_a_batch_names_the_cause(gateway, change, status, cause):
    body = {"input_file_id": upload(gateway, b"").id, "endpoint": "/v1/completions"}
    response = gateway.http.post("/v1/batches", json=body | change)
    assert response.status_code == status
    assert cause in check_error(response)["message"]


def test_a_batch_that_has_ended_cannot_be_cancelled(gateway):
    batch = wait_for(gateway, create(gateway, jsonl(seeded(1))))
    with pytest.raises(openai.ConflictError, match="completed"):
        gateway.openai.batches.cancel(batch.id)
    with pytest.raises(openai.NotFoundError):
        gateway.openai.batches.cancel("batch_typo")


def test_an_expired_batch_keeps_its_answers_and_lists_the_other_lines(gateway, standin_stack):
    content = jsonl([line("slow", prompt="mute"), *seeded(5)])
    batch = wait_for(gateway, create(gateway, content, completion_window="2s"))
    output, [error] = answers(gateway, batch)
    assert (batch.status, batch.expires_at - batch.created_at) == ("expired", 2)
    assert (error["custom_id"], error["error"]["code"]) == ("slow", "batch_expired")
    assert_each_once(output, 5)
    assert not jobs_of(standin_stack.server, batch)


def test_lines_wait_at_low_priority_a_window_at_a_time_and_any_gateway_cancels_them(
    server, tmp_path
):
    content = jsonl([*seeded(3), *(line(f"slow {n}", prompt="mute") for n in range(20))])
    with Worker(server, "standin", command=standin.COMMAND, max_jobs=1):
        with Gateway(tmp_path, redis=server.url, batch_window=4) as first:
            batch = create(first, content)
            wait_for(first, batch, lambda now: now.request_counts.completed == 3)
            wait_until(lambda: server.overview()["standin"].queued["low"] == 3)
            assert len(jobs_of(server, batch)) == 4
            first.process.terminate()
            assert first.process.wait(60) == 0
        with Gateway(tmp_path, redis=server.url) as second:
            assert second.openai.batches.cancel(batch.id).status == "cancelling"
            batch = wait_for(second, batch)
            output, errors = answers(second, batch)
            assert second.openai.batches.cancel(batch.id) == batch
    assert batch.status == "cancelled"
    assert_each_once(output, 3)
    assert sorted(int(each["custom_id"].split()[1]) for each in errors) == list(range(20))
    assert {each["error"]["code"] for each in errors} == {"batch_cancelled"}
    assert not jobs_of(server, batch)


def test_each_line_is_answered_once_through_dead_and_stalled_gateways_and_a_redis_restart(tmp_path):
    def go_on(gateway):
        done = gateway.openai.batches.retrieve(batch.id).request_counts.completed
        now = wait_for(gateway, batch, lambda now: now.request_counts.completed > done + 20)
        assert now.status == "in_progress"

    def end_lease():  # As five seconds would.
        server.redis.zadd("tokenspool:feeds", {batch.id: 0}, xx=True)

    lines = seeded(600)
    lines[50::100] = [b"bad"] * 6
    lines += seeded(600)[50::100]
    with (
        RedisServer(tmp_path, *DURABLE) as server,
        Worker(server, "standin", command=standin.COMMAND, step_seconds=0.02, max_jobs=8) as worker,
        Gateway(tmp_path, redis=server.url, batch_window=32, file_retention=3600) as killed,
    ):
        batch = create(killed, jsonl(lines))
        killed.openai.files.delete(batch.input_file_id)
        go_on(killed)
        killed.stop()
        end_lease()
        with Gateway(tmp_path, redis=server.url) as stalled:
            go_on(stalled)
            stalled.process.send_signal(signal.SIGSTOP)
            end_lease()
            with Gateway(tmp_path, redis=server.url) as last:
                go_on(last)
                stalled.process.send_signal(signal.SIGCONT)
                go_on(last)
                with worker.paused():
                    server.stop()
                    server.start()
                batch = wait_for(last, batch)
                output, errors = answers(last, batch)
        assert not server.redis.exists(f"tokenspool:content:{batch.input_file_id}")
        assert 0 < server.redis.ttl(f"tokenspool:batch:{batch.id}") <= 3600
    assert batch.request_counts.to_dict() == {"total": 606, "completed": 600, "failed": 6}
    assert_each_once(output, 600)
    numbers = sorted(int(each["error"]["message"].split(":")[0].split()[1]) for each in errors)
    assert numbers == list(range(51, 600, 100))


def test_a_line_whose_job_redis_loses_is_run_again(gateway, standin_stack):
    with standin_stack.worker.paused():
        batch = create(gateway, jsonl(seeded(1)))
        standin_stack.redis.delete(*wait_until(lambda: jobs_of(standin_stack.server, batch)))
    assert_each_once(answers(gateway, wait_for(gateway, batch))[0], 1)


def test_more_batches_than_a_gateway_feeds_at_once_take_turns(server, tmp_path):
    shrink = "from tokenspool.producer.gateway.batches import feeder as f"
    shrink += "; f.MAX_FEEDS, f.TURN_SECONDS, f.TICK = 1, 0.5, 0.1"
    program = f"{shrink}; from tokenspool.__main__ import main; main()"
    with (
        Worker(server, "standin", command=standin.COMMAND),
        Gateway(
            tmp_path, command=(sys.executable, "-c", program, "serve"), redis=server.url
        ) as one,
    ):
        endless = create(one, jsonl([line("slow", prompt="mute")]))
        wait_for(one, endless, lambda now: now.status == "in_progress")
        assert_each_once(answers(one, wait_for(one, create(one, jsonl(seeded(3)))))[0], 3)
        one.openai.batches.cancel(endless.id)
        assert wait_for(one, endless).status == "cancelled"
