"""What the gateway does right without being asked to."""

import re
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support import batches, standin
from support.checkpoints import tiny_model
from support.gateway import Gateway
from support.stack import Worker, free_port, wait_until
from tests.producer.support import job_ids

QUESTION = [{"role": "user", "content": "Well?"}]
THOUGHT = {"messages": QUESTION, "seed": 1, "max_tokens": 12}


@pytest.mark.parametrize(
    ("asked", "named"), [("auto", "default"), ("fast", "priority"), ("flex", "flex")]
)
def test_an_answer_names_its_tier(gateway, asked, named):
    request = {"model": "standin", "messages": QUESTION, "service_tier": asked}
    create = gateway.openai.chat.completions.create
    assert {each.service_tier for each in [create(**request), *create(**request, stream=True)]} == {
        named
    }


def test_a_constrained_completion_has_no_default_limit_of_16_tokens(tiny):
    answer = tiny.openai.completions.create(
        model="tiny", prompt="a", extra_body={"regex": "[0-9]{40}"}
    )
    assert re.fullmatch("[0-9]{40}", answer.choices[0].text)


def test_a_body_with_too_many_items_is_refused_unparsed(gateway):
    for route in "/jobs", "/v1/chat/completions":
        answer = gateway.http.post(route, json={"model": "standin", "messages": [{}] * 300_000})
        assert (answer.status_code, answer.json()["error"]["code"]) == (413, "body_too_large")


def test_a_batch_reports_thinking_if_its_gateway_does(thinker, tmp_path):
    line = batches.line("1", "/v1/chat/completions", "thinker", **THOUGHT)
    with Gateway(tmp_path, redis=thinker.redis_url, reasoning=True) as gateway:
        batch = batches.create(gateway, batches.jsonl([line]), "/v1/chat/completions")
        [answer], _ = batches.answers(gateway, batches.wait_for(gateway, batch))
    assert answer["response"]["body"]["choices"][0]["message"]["reasoning_content"]


def test_the_choices_of_a_request_and_the_lines_of_a_batch_keep_to_one_model(
    server, tmp_path, tiny_folder
):
    other, job = (
        tiny_model(tmp_path / "other", intermediate_size=96),
        {"prompt": "a", "temperature": 0},
    )
    settings = {"name": "m", "threads": 1, "max_jobs": 2}
    with (
        Worker(server, tiny_folder, **settings),
        Worker(server, other, **settings),
        Gateway(tmp_path, redis=server.url) as gateway,
    ):
        fingerprints = {each.fingerprint for each in server.overview()["m"].workers}
        answer = gateway.openai.completions.create(model="m", n=12, **job)
        lines = [batches.line(str(n), model="m", **job) for n in range(12)]
        batch = batches.wait_for(gateway, batches.create(gateway, batches.jsonl(lines)))
        answers, _ = batches.answers(gateway, batch)
    assert (len(fingerprints), len({each.text for each in answer.choices})) == (2, 1)
    assert answer.system_fingerprint in fingerprints
    assert (len(answers), len({*map(batches.text_of, answers)})) == (12, 1)
    assert len({each["response"]["body"]["system_fingerprint"] for each in answers}) == 1
    assert not server.redis.keys("tokenspool:pin:*")


def test_a_killed_gateways_jobs_are_cancelled(server, tmp_path):
    request = {"model": "m", "prompt": "a", "max_tokens": 10**6, "n": 3}
    with (
        Worker(server, "m", command=standin.COMMAND, step_seconds=0.05),
        ThreadPoolExecutor() as pool,
    ):
        with Gateway(tmp_path, redis=server.url) as gateway:
            kept = gateway.http.post("/jobs", json={"model": "m", "prompt": "mute"}).json()["id"]
            pool.submit(gateway.http.post, "/v1/completions", json=request)
            wait_until(lambda: len(job_ids(server.redis)) == 4)
        wait_until(lambda: job_ids(server.redis) == {kept})


def test_a_private_stack_has_its_batches_again_after_a_kill(tmp_path, tiny_folder, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    line = batches.line("1", model=str(tiny_folder), prompt="a")
    with Gateway(tmp_path, model=tiny_folder) as gateway:
        batch = batches.wait_for(gateway, batches.create(gateway, batches.jsonl([line])))
        before = batches.answers(gateway, batch)
    with Gateway(tmp_path, model=tiny_folder) as gateway:
        assert batches.answers(gateway, gateway.openai.batches.retrieve(batch.id)) == before
    [folder] = (tmp_path / "data/tokenspool").iterdir()
    assert (len(before[0]), stat.S_IMODE(folder.stat().st_mode)) == (1, 0o700)


def test_a_batch_that_fills_redis_says_so_and_leaves_room_for_chat(server, tmp_path):
    lines = [batches.line(str(n), model="m", prompt="a", max_tokens=200) for n in range(1200)]
    with (
        Worker(server, "m", command=standin.COMMAND),
        Gateway(tmp_path, redis=server.url) as gateway,
    ):
        file = batches.upload(gateway, batches.jsonl(lines))
        server.redis.config_set("maxmemory", int(server.redis.info()["used_memory"] / 0.8) + 2**20)
        options = {"endpoint": "/v1/completions", "completion_window": "24h"}
        batch = gateway.openai.batches.create(input_file_id=file.id, **options)
        waiting = batches.wait_for(gateway, batch, lambda now: now.errors)
        assert (waiting.status, waiting.errors.data[0].code) == ("in_progress", "storage_full")
        assert gateway.openai.completions.create(model="m", prompt="a").choices[0].text
        server.redis.config_set("maxmemory", 0)
        ended = batches.wait_for(gateway, batch)
    assert (ended.request_counts.completed, ended.errors) == (len(lines), None)


def test_the_metrics_port_needs_no_key_and_has_nothing_else(standin_stack, tmp_path):
    port = free_port()
    with (
        Gateway(tmp_path, redis=standin_stack.url, api_key="k", metrics_port=port) as gateway,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as scraper,
    ):
        assert "tokenspool_queue_age_seconds" in scraper.get("/metrics").text
        assert scraper.get("/v1/files", headers={"Authorization": "Bearer k"}).status_code == 404
        assert gateway.http.get("/metrics").status_code == 401
