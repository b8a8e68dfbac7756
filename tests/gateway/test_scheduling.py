"""The parameters that say when and where a request runs, and models with no worker just now."""

import concurrent.futures
import json

import msgpack
import openai
import pytest

from support import standin
from support.gateway import Gateway
from support.plain import fcall
from support.stack import Worker, wait_until
from tests.gateway.shapes import check_error
from tokenspool.producer.openai.batch_lines import read_batch_line
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.formats import FORMAT

JSON = {"content-type": "application/json"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/jobs"])
@pytest.mark.parametrize(
    ("parameters", "recorded"),
    [
        ({"service_tier": "auto"}, {"lane": "normal", "group": None}),
        ({"service_tier": "priority"}, {"lane": "high"}),
        ({"service_tier": "fast"}, {"lane": "high"}),
        ({"service_tier": "flex"}, {"lane": "low"}),
        (
            {"service_tier": "flex", "priority": "high", "group": "模"},
            {"lane": "high", "group": "模"},
        ),
        ({"prompt_cache_key": "ours"}, {"affinity": "ours"}),
        ({"prompt_cache_key": "\ud800" * 2000}, {"state": "queued"}),
    ],
)
def test_parameters_reach_the_ledger(workerless, path, parameters, recorded):
    gateway, redis = workerless, workerless.server.redis
    redis.flushall()
    body = json.dumps({"model": "m", **CHAT, **parameters})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(gateway.http.post, path, content=body, headers=JSON)
        [key] = wait_until(lambda: redis.keys("tokenspool:job:*"), timeout=20)
        record = redis.hgetall(key)
        fcall(redis, "cancel", key.removeprefix(b"tokenspool:job:"))
    found = {name: (value := record.get(name.encode())) and value.decode() for name in recorded}
    assert found == recorded
    assert b"affinity" in record
    assert msgpack.unpackb(record[b"payload"]) == CHAT | (
        {} if path == "/jobs" else {"include": ["model", "usage"]}
    )


@pytest.mark.parametrize("tier", ["fastest", ["flex"], 1])
def test_an_unknown_service_tier_is_refused(workerless, tier):
    answer = workerless.http.post("/jobs", json={"model": "m", **CHAT, "service_tier": tier})
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "service_tier")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/jobs"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("priority", value) for value in ("urgent", True, ["high"])),
        *(("expires", value) for value in (0, "1", True, 1e10)),
        *(("group", value) for value in ("", 7, "é" * 513)),
    ],
)
def test_a_bad_parameter_is_refused_by_name(workerless, path, name, value):
    response = workerless.http.post(path, json={"model": "m", **CHAT, name: value})
    assert (response.status_code, check_error(response)["param"]) == (400, name)


def test_a_batch_line_cannot_leave_its_batch_s_place_in_the_queue():
    row = {"custom_id": "1", "url": "/v1/chat/completions", "body": CHAT | {"priority": "high"}}
    with pytest.raises(InvalidJob, match="not for a batch"):
        read_batch_line(row, "m", {}, {}, FORMAT)


def test_an_expected_model_is_listed_and_its_request_can_expire(workerless):
    gateway = workerless
    assert [model.id for model in gateway.openai.models.list()] == ["m"]
    response = gateway.http.post(
        "/v1/chat/completions", json={"model": "m", **CHAT, "expires": 0.05}
    )
    assert (response.status_code, check_error(response)["code"]) == (503, "expired")
    with pytest.raises(openai.NotFoundError):
        gateway.openai.chat.completions.create(model="n", **CHAT)


def test_a_model_that_lately_had_a_worker_queues_until_its_retention_has_passed(server, tmp_path):
    def visit(model, retention):
        with Worker(server, model, command=standin.COMMAND, retention=retention) as worker:
            wait_until(lambda: not server.overview()[model].queued["normal"])
            answered = answer and answer.result(60)
            worker.process.terminate()
            worker.process.wait()
        return answered

    def status(model):
        return gateway.http.get(f"/v1/models/{model}").status_code

    answer = None
    visit("retired", retention=1)
    visit("resting", retention=600)
    with (
        Gateway(tmp_path, redis=server.url) as gateway,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        request = {"model": "resting", "seed": 1, "max_tokens": 3, **CHAT}
        answer = pool.submit(gateway.openai.chat.completions.create, **request)
        wait_until(lambda: "resting" in server.overview(), timeout=20)
        assert visit("resting", retention=600).choices[0].message.content == standin.text(1, 3)
        wait_until(lambda: status("retired") == 404, timeout=20)
        assert [status("resting"), status("restnig")] == [200, 404]


def test_usage_counts_the_cached_tokens_of_a_later_turn(tiny):
    def ask(messages, **options):
        create = tiny.openai.chat.completions.create
        return create(model="tiny", messages=messages, max_tokens=2, n=2, **options)

    opening = [{"role": "system", "content": "Count what is cached. " * 20}, *CHAT["messages"]]
    first = ask(opening).usage
    assert first.prompt_tokens_details.cached_tokens < 16
    later = [*opening, {"role": "assistant", "content": "Yes?"}, *CHAT["messages"]]
    *_, last = ask(later, stream=True, stream_options={"include_usage": True})
    cached = last.usage.prompt_tokens_details.cached_tokens
    assert first.prompt_tokens // 16 * 16 <= cached < last.usage.prompt_tokens


def test_cached_tokens_do_not_spell_out_another_callers_prompt(tiny):
    def cached(pin):
        prompt = f"{'Dear bank, ' * 6}my PIN is {pin}, and that is all."
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 1}
        usage = tiny.http.post("/v1/completions", json=body).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached(4821)
    assert [cached(guess) for guess in (4829, 4899, 4999, 9999)] == [16] * 4
