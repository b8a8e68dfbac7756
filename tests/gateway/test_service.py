"""The gateway as a service: callers who leave, limits, outages, keys, starting and stopping."""

import asyncio
import http.client
import json
import subprocess
import sys
import time

import openai
import pytest
from openai.types import Model

from support import standin
from support.gateway import Gateway, events
from support.stack import DURABLE, RedisServer, Worker, clean_environment, wait_until
from tests.gateway.shapes import check, check_error, complete
from tokenspool import Client
from tokenspool.producer.gateway.queue_client import REQUEST_TIMEOUT

# The package marks the whole completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ENDLESS = {"model": "standin", "prompt": "Hi", "max_tokens": 10**6}


def request_jobs(stack):
    """The ids in Redis of the jobs that OpenAI requests made."""
    return [key.decode().split(":")[2] for key in stack.redis.keys("tokenspool:job:cmpl-*")]


def post_and_stay(gateway, body):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def serve(*flags, before=""):
    program = f"import sys; {before or 'pass'}; from tokenspool.__main__ import main; main()"
    command = [sys.executable, "-c", program, "serve", *map(str, flags)]
    return subprocess.run(
        command, capture_output=True, text=True, env=clean_environment(), timeout=120
    )


def test_models_are_those_that_workers_serve(gateway, standin_stack):
    with Client(standin_stack.url, "only/queued") as client:
        waiting = client.submit({"prompt": "Hi"})
        [model] = gateway.openai.models.list()
        with pytest.raises(openai.NotFoundError, match="served now: standin") as failure:
            complete(gateway, "only/queued", prompt="Hi")
        waiting.cancel()
    described = model.to_dict()
    assert described.pop("max_model_len") == 2048  # As vLLM has it.
    assert check(Model, described)["id"] == "standin"
    assert gateway.openai.models.retrieve("standin") == model
    assert check_error(failure.value.response)["code"] == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="only/queued"):
        gateway.openai.models.retrieve("only/queued")
    assert gateway.http.post("/jobs", json={"model": "x", "prompt": "Hi"}).status_code == 404


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hi", "mute"], ids=["in mid-answer", "before any token"])
def test_leaving_a_request_cancels_its_jobs(gateway, standin_stack, stream, prompt):
    connection = post_and_stay(gateway, ENDLESS | {"prompt": prompt, "stream": stream, "n": 3})
    wait_until(lambda: standin_stack.server.overview()["standin"].running == 3)
    assert len(request_jobs(standin_stack)) == 3
    connection.close()
    wait_until(lambda: not request_jobs(standin_stack))


def test_hundreds_of_streams_each_get_their_own_text_and_leave_nothing(gateway, standin_stack):
    async def text(client, seed):
        request = {"model": "standin", "prompt": "Hi", "seed": seed, "max_tokens": 5}
        stream = await client.completions.create(**request, stream=True)
        return "".join([event.choices[0].text async for event in stream])

    async def texts():
        async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="unused") as client:
            return await asyncio.gather(*(text(client, seed) for seed in range(200)))

    assert asyncio.run(texts()) == [standin.text(seed, 5) for seed in range(200)]
    assert not request_jobs(standin_stack)


def test_a_job_that_ends_badly_in_mid_stream_raises_in_the_client(gateway, standin_stack):
    stream = gateway.openai.completions.create(**ENDLESS, n=2, stream=True)
    with Client(standin_stack.url) as client:
        client.job(f"{next(stream).id}-1").cancel()
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)
    assert not request_jobs(standin_stack)


def test_a_request_whose_job_redis_loses_gets_a_503(server, tmp_path):
    with (
        Worker(server, "standin", command=standin.COMMAND),
        Gateway(tmp_path, redis=server.url) as gateway,
    ):
        connection = post_and_stay(gateway, ENDLESS | {"prompt": "mute"})
        wait_until(lambda: request_jobs(server))
        server.redis.flushall()
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (503, "job_lost")
        connection.close()


@pytest.mark.parametrize("path", ["/jobs", "/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"model": "standin", "prompt": "\xff"}',
        b'{"model": "standin", "prompt": "a", "\\ud83d": 1}',
        b'{"model": "standin", "prompt": "a", "temperature": NaN}',
        b'{"model": "\\ud83d", "prompt": "a"}',
        b"[" * 100_000,
    ],
    ids=lambda body: repr(body[:60]),
)
def test_a_malformed_body_gets_a_400(gateway, path, body):
    response = gateway.http.post(path, content=body)
    assert (response.status_code, check_error(response)["type"]) == (400, "invalid_request_error")


def test_a_body_past_the_limit_gets_a_413_whether_or_not_it_says_its_length(gateway):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=120)
    connection.request("POST", "/jobs", headers={"Content-Length": 2**40})
    assert connection.getresponse().status == 413
    connection.close()
    response = gateway.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(9)))
    assert (response.status_code, check_error(response)["code"]) == (413, "body_too_large")


@pytest.mark.parametrize(("path", "status"), [("/v1/moderations", 404), ("/v1/models", 405)])
def test_other_routes_and_methods_get_openais_error_shape(gateway, path, status):
    response = gateway.http.post(path)
    assert (response.status_code, check_error(response)["type"]) == (
        status,
        "invalid_request_error",
    )


def test_a_full_queue_gets_a_429_and_keeps_none_of_the_requests_jobs(server, tmp_path):
    with (
        Worker(server, "standin", command=standin.COMMAND, max_jobs=1, max_queued=2),
        Gateway(tmp_path, redis=server.url) as gateway,
    ):
        with pytest.raises(openai.RateLimitError) as failure:
            complete(gateway, "standin", prompt="mute", n=50)
        assert check_error(failure.value.response)["code"] == "queue_full"
        assert not request_jobs(server)


def test_with_redis_down_new_requests_get_a_503_and_those_under_way_go_on_after(tmp_path):
    with (
        RedisServer(tmp_path, *DURABLE) as server,
        Worker(server, "standin", command=standin.COMMAND, step_seconds=0.005),
        Gateway(tmp_path, redis=server.url) as gateway,
    ):
        request = ENDLESS | {"seed": 1, "max_tokens": 300}
        stream = gateway.openai.completions.create(**request, stream=True)
        server.stop()
        with pytest.raises(openai.InternalServerError) as failure:
            complete(gateway, "standin", prompt="Hi")
        assert failure.value.status_code == 503
        assert str(server.port) not in check_error(failure.value.response)["message"]
        assert gateway.http.get("/health").status_code == 503
        assert gateway.http.get("/jobs/a/events").status_code == 503
        resumed = gateway.http.get("/jobs/a/events", headers={"Last-Event-ID": "1-0"})
        assert (resumed.status_code, resumed.text) == (200, "retry: 1000\n\n")
        server.start()
        assert "".join(event.choices[0].text for event in stream) == standin.text(1, 300)
        assert gateway.http.get("/health").status_code == 200


def test_the_job_of_a_caller_who_leaves_during_an_outage_ends_once_redis_is_back(tmp_path):
    with (
        RedisServer(tmp_path, *DURABLE) as server,
        Worker(server, "standin", command=standin.COMMAND, step_seconds=0.005),
        Gateway(tmp_path, redis=server.url) as gateway,
    ):
        connection = post_and_stay(gateway, ENDLESS)
        wait_until(lambda: request_jobs(server))
        server.stop()
        connection.close()
        time.sleep(3 * REQUEST_TIMEOUT)
        server.start()
        wait_until(lambda: not request_jobs(server), timeout=30)


def test_with_no_worker_it_ends_overdue_jobs_and_is_healthy_while_redis_takes_jobs(
    server, tmp_path
):
    with Gateway(tmp_path, redis=server.url) as gateway, Client(server.url, "m") as client:
        client.submit({"prompt": "Hi"}, expires=0.01, notify="n")
        wait_until(lambda: server.redis.exists("tokenspool:done:n"), timeout=30)
        assert gateway.http.get("/health").status_code == 200
        server.redis.config_set("maxmemory", 1)
        assert "out of memory" in check_error(gateway.http.get("/health"))["message"]
        server.redis.config_set("maxmemory", 0, "min-replicas-to-write", 1)
        assert gateway.http.get("/health").status_code == 503
        # Workers cannot say that they live during an outage, so a 404 would be wrong.
        body = {"model": "m", "prompt": "Hi"}
        wait_until(lambda: gateway.http.post("/jobs", json=body).status_code == 503, timeout=30)


def test_a_stream_that_waits_gets_headers_and_heartbeats_and_then_its_error(
    standin_stack, tmp_path
):
    hasten = "from tokenspool.producer.gateway import transport; transport.HEARTBEAT_SECONDS = 0.1"
    command = (
        sys.executable,
        "-c",
        f"{hasten}; from tokenspool.__main__ import main; main()",
        "serve",
    )
    body = ENDLESS | {"prompt": "mute", "stream": True}
    with (
        Gateway(tmp_path, command=command, redis=standin_stack.url) as gateway,
        gateway.http.stream("POST", "/v1/completions", json=body, timeout=30) as response,
        Client(standin_stack.url) as client,
    ):
        lines = filter(None, response.iter_lines())
        assert (response.status_code, next(lines), next(lines)) == (200, ": waiting", ": waiting")
        client.job(*wait_until(lambda: request_jobs(standin_stack))).cancel()
        error, end = (line.removeprefix("data: ") for line in lines if line != ": waiting")
    assert (json.loads(error)["error"]["code"], end) == ("cancelled", "[DONE]")


def test_a_key_closes_all_but_the_page_the_health_check_and_a_signed_url(standin_stack, tmp_path):
    with Gateway(tmp_path, redis=standin_stack.url, api_key="sesame") as gateway:
        with pytest.raises(openai.AuthenticationError) as failure:
            gateway.openai.models.list()
        assert check_error(failure.value.response)["code"] == "invalid_api_key"
        assert gateway.openai.with_options(api_key="sesame").models.list().data
        assert [gateway.http.get(path).status_code for path in ("/", "/health")] == [200, 200]

        body = {"model": "standin", "prompt": "Hi", "max_tokens": 2}
        job = gateway.http.post("/jobs", json=body, headers={"Authorization": "Bearer sesame"})
        path, query = job.json()["events"].split("?")
        assert len(list(events(gateway.http.get(f"{path}?{query}")))) == 2
        for method, closed in [
            ("POST", "/jobs"),
            ("POST", "/v1/chat/completions"),
            ("GET", path),
            ("GET", f"/jobs/other/events?{query}"),
            ("DELETE", f"{job.headers['location']}?{query}"),
        ]:
            assert gateway.http.request(method, closed).status_code == 401
        assert "sesame" not in query + gateway.log()


def test_only_the_pages_of_allowed_origins_may_post(standin_stack, tmp_path):
    def post(origin):
        headers = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
        return gateway.http.post("/jobs", json=ENDLESS | {"max_tokens": 1}, headers=headers)

    with Gateway(tmp_path, redis=standin_stack.url, allow_origin="http://a.test/") as gateway:
        assert post("http://b.test").status_code == 403
        allowed = post("http://a.test")
        assert allowed.status_code == 201
        assert allowed.headers["access-control-allow-origin"] == "http://a.test"


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "rebound.test"}, "forbidden_host"),
        ({"Host": "localhost.rebound.test:8000"}, "forbidden_host"),
        ({"Origin": "http://b.test"}, "forbidden_origin"),
        ({"Origin": "null"}, "forbidden_origin"),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, "forbidden_origin"),
        ({"Origin": "http://localhost:8000", "Host": "LOCALHOST:8000"}, None),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, None),
        ({"Host": "[::1]:8000"}, None),
    ],
)
def test_with_no_key_another_sites_page_can_neither_read_nor_post(gateway, headers, code):
    read = gateway.http.get("/v1/files", headers=headers)
    posted = gateway.http.post("/jobs", json=ENDLESS | {"max_tokens": 1}, headers=headers)
    if code:
        assert [check_error(each)["code"] for each in (read, posted)] == [code, code]
    assert [read.status_code, posted.status_code] == ([403, 403] if code else [200, 201])


def test_with_no_key_it_answers_to_the_names_that_it_was_given(standin_stack, tmp_path):
    with Gateway(tmp_path, redis=standin_stack.url, allow_host="Gateway") as gateway:
        assert gateway.http.get("/v1/models", headers={"Host": "gateway:8000"}).status_code == 200


def test_it_binds_loopback_and_refuses_another_address_without_a_key(gateway, server):
    assert gateway.log().startswith("serving on http://127.0.0.1:")
    refusal = serve("--host", "0.0.0.0", "--port", 0, "--redis", server.url).stderr
    assert "set TOKENSPOOL_API_KEY, make a key" in refusal
    # The bad URL ends it after that check, and before it listens.
    exposed = ["--host", "0.0.0.0", "--port", 0, "--redis", "nonsense"]
    for consent in ["--api-key", "sesame"], ["--no-auth"]:
        assert "URL" in serve(*exposed, *consent).stderr


def test_traces_over_grpc_are_refused_and_not_sent_as_something_else(server):
    otel = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
    }
    ended = serve("--redis", server.url, "--port", 0, before=f"import os; os.environ |= {otel}")
    assert (ended.returncode, "not 'grpc'" in ended.stderr) == (2, True)


def test_it_refuses_a_redis_that_could_evict_results(server):
    server.redis.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    assert "policy is allkeys-lru" in serve("--redis", server.url, "--port", 0).stderr


def test_what_keeps_it_from_starting_is_said_in_one_line(gateway):
    for ended, cause in [
        (serve(), "give --model"),
        (serve("--model", "m", "--api-key", ""), "--api-key"),
        (serve("--model", "m", before="import os; os.environ['TOKENSPOOL_API_KEY'] = ''"), "empty"),
        (serve("--model", "m", "--api-key", "a", "--api-key=b"), "--api-key was given twice"),
        (serve("--model", "a", "--model", "b"), "--model was given twice"),
        (serve("--model", "m", "--port", gateway.port), "already in use"),
        (serve("--model", "m", before="sys.modules['fastapi'] = None"), '"gateway" extra'),
    ]:
        assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
        assert cause in ended.stderr


def test_without_redis_it_runs_a_private_stack_and_sigterm_ends_it_all(tiny_folder, tmp_path):
    with Gateway(tmp_path, model=tiny_folder, threads=1) as gateway:
        body = complete(gateway, str(tiny_folder), prompt="Hi", max_tokens=3, seed=1)
        assert body["usage"]["completion_tokens"] == 3
        assert gateway.openai.models.retrieve(str(tiny_folder)).id == str(tiny_folder)
        gateway.process.terminate()
        assert gateway.process.wait(60) == 0


def test_a_request_cut_off_by_sigterm_gets_a_503_and_leaves_no_job(standin_stack, tmp_path):
    with Gateway(tmp_path, redis=standin_stack.url) as gateway:
        connection = post_and_stay(gateway, ENDLESS)
        wait_until(lambda: request_jobs(standin_stack))
        gateway.process.terminate()
        assert connection.getresponse().status == 503
        assert gateway.process.wait(60) == 0
        connection.close()
    assert not request_jobs(standin_stack)
