"""Traces, as a collector gets them from the OTLP exporter of real gateways and workers."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from opentelemetry.sdk.trace import TracerProvider

import tokenspool
from support import oracle, standin
from support.checkpoints import SMOL
from support.collector import Collector
from support.gateway import SERVE, Gateway
from support.stack import SHORT_LEASE, WORKER, Stack, Worker, wait_until
from tokenspool import Client, Job

CALLER = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def stack(collector, tmp_path_factory):
    command = collector.traced(standin.COMMAND, OTEL_SERVICE_NAME="fleet-a")
    with Stack(tmp_path_factory.mktemp("stack"), "standin", command=command) as stack:
        yield stack


@pytest.fixture
def client(stack):
    with Client(stack.url, "standin") as client:
        yield client


@pytest.fixture
def trace():
    return os.urandom(16).hex()


def traceparent(trace, flags="01"):
    return f"00-{trace}-{CALLER}-{flags}"


def names(spans):
    return [span.name for span in spans]


def job_span(collector, id):
    def spans():
        return [span for span in collector.spans if span.attributes.get("gen_ai.response.id") == id]

    [span] = wait_until(spans)
    return span


def test_one_trace_runs_from_the_caller_through_a_killed_worker_to_the_end(
    collector, trace, server, tiny_folder, tmp_path
):
    messages = [{"role": "user", "content": "The password is xylophone."}]
    settings = {"command": collector.traced(WORKER), "name": "tiny", "threads": 1, "wait": False}
    settings["lease"] = SHORT_LEASE
    with ExitStack() as running:
        workers = [running.enter_context(Worker(server, tiny_folder, **settings)) for _ in "ab"]
        gateway = Gateway(tmp_path, command=collector.traced(SERVE), redis=server.url)
        running.enter_context(gateway)
        for worker in workers:
            worker.wait_until(worker.presence, timeout=300)
        stream = gateway.openai.chat.completions.create(
            model="tiny",
            messages=messages,
            max_tokens=1500,
            temperature=0.5,
            stop="xylophone",
            stream=True,
            extra_body={"ignore_eos": True},
            extra_headers={"traceparent": traceparent(trace)},
        )
        for worker in workers:  # So that the job cannot end before its owner is known.
            os.kill(worker.engine_pid(), signal.SIGSTOP)
        owner = collector.wait_for(trace=trace, name="prefill").attributes["tokenspool.worker"]
        first, second = sorted(workers, key=lambda each: f":{each.process.pid}:" not in owner)
        first.stop()
        os.kill(second.engine_pid(), signal.SIGCONT)
        last = [*stream][-1]
        job = collector.wait_for(trace=trace, name="chat tiny")
        request = collector.wait_for(trace=trace, name="POST /v1/chat/completions")
        successor = second.presence().name

    assert (request.parent, request.service) == (CALLER, "tokenspool-gateway")
    assert request.attributes["tokenspool.request_id"] == stream.response.headers["x-request-id"]
    assert (job.parent, job.service, job.events) == (request.id, "tokenspool-worker", ["takeover"])
    phases = collector.children(job)
    assert [(span.name, span.attributes["tokenspool.worker"]) for span in phases] == [
        ("queue", owner),
        ("prefill", owner),
        ("prefill", successor),
        ("decode", successor),
    ]
    assert len(collector.find(trace=trace)) == 6
    assert phases[2].attributes["tokenspool.resumed_tokens"] > 0
    assert phases[1].end < phases[2].start < phases[2].end <= phases[3].start < job.end

    prompt = oracle.tokenizer(SMOL).apply_chat_template(messages, add_generation_prompt=True)
    assert job.attributes.pop("gen_ai.response.time_to_first_chunk") > 0
    assert (
        job.attributes.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "tokenspool",
            "gen_ai.request.model": "tiny",
            "gen_ai.request.max_tokens": 1500,
            "gen_ai.request.temperature": 0.5,
            "gen_ai.response.id": f"{last.id}-0",
            "gen_ai.response.finish_reasons": ["length"],
            "gen_ai.usage.input_tokens": len(prompt["input_ids"]),
            "gen_ai.usage.output_tokens": 1500,
        }.items()
    )
    assert b"xylophone" not in b"".join(collector.bodies)


def test_a_failed_job_has_its_code_and_not_its_message(collector, trace, server, tiny_folder):
    with Worker(server, tiny_folder, command=collector.traced(WORKER), name="tiny", threads=1):
        for number, payload in enumerate([b"\x81\xa9marzipans\x01", b"\xc1", b"\x91\x01"]):
            call = ("tiny", f"bad-{number}", payload, "TRACE", traceparent(trace))
            server.redis.fcall("tokenspool_submit", 0, *call)
            job = job_span(collector, f"bad-{number}")
            assert (job.failed, job.attributes["error.type"]) == (True, "invalid_job")
        with Client(server.url) as client, pytest.raises(tokenspool.JobFailed, match="marzipans"):
            client.job("bad-0").result()
    assert b"marzipans" not in b"".join(collector.bodies)


def test_every_way_to_submit_continues_the_current_span(collector, stack, client, tmp_path):
    job = {"prompt": "Hi", "max_tokens": 3}
    with TracerProvider().get_tracer("shop").start_as_current_span("checkout") as span:
        client.submit(job).result()
        list(client.map([job] * 20))
        list(tokenspool.run([job], tmp_path / "out.jsonl", model="standin", redis=stack.url))
    context = span.get_span_context()
    caller = {"trace": f"{context.trace_id:032x}", "parent": f"{context.span_id:016x}"}
    wait_until(lambda: len(collector.find(**caller)) == 22)
    for job in collector.find(**caller):
        assert (job.name, job.service) == ("text_completion standin", "fleet-a")
        assert names(collector.children(job)) == ["queue", "prefill", "decode"]


def test_a_job_with_no_caller_is_one_trace_across_a_stopping_worker(collector, server):
    settings = {"command": collector.traced(standin.COMMAND), "step_seconds": 0.01}
    with Client(server.url, "standin") as client:
        with Worker(server, "standin", **settings) as first:
            handle = client.submit(Job(prompt="Hi", max_tokens=100_000))
            next(handle.stream())
            first.process.terminate()
            assert first.process.wait() == 0
        published = server.redis.xlen(f"tokenspool:stream:{handle.id}")
        with Worker(server, "standin", **settings):
            next(handle.stream(after=published))
            handle.cancel()
            job = job_span(collector, handle.id)
    assert (job.parent, job.attributes["gen_ai.response.finish_reasons"]) == ("", ["cancelled"])
    phases = collector.children(job)
    assert names(phases) == ["queue", "prefill", "decode", "prefill", "decode"]
    assert [span for span in phases if "tokenspool.interrupted" in span.attributes] == [phases[2]]
    assert phases[3].attributes["tokenspool.resumed_tokens"] == published


def test_a_gateway_that_makes_no_spans_passes_the_header_on(collector, trace, stack, tmp_path):
    def run(header):
        body = {"model": "standin", "prompt": "Hi"}
        id = gateway.http.post("/jobs", json=body, headers={"traceparent": header}).json()["id"]
        wait_until(lambda: gateway.http.get(f"/jobs/{id}").json()["status"] == "done")
        return id

    with Gateway(tmp_path, redis=stack.url) as gateway:
        unsampled = os.urandom(16).hex()
        run(traceparent(unsampled, flags="00"))
        for header in (traceparent(trace), f"07-{trace}-{CALLER}-01-later"):
            job = job_span(collector, run(header))
            assert (job.trace, job.parent) == (trace, CALLER)
        for header in ("nonsense", traceparent("0" * 32), traceparent(trace) + "-more"):
            assert job_span(collector, run(header)).parent == ""
    assert not collector.find(trace=unsampled)


def test_a_provider_that_is_set_up_already_is_used(server, tmp_path):
    program = """if True:
        import runpy
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        runpy.run_module("tokenspool", run_name="__main__")
    """
    command = (sys.executable, "-c", program, "serve")
    with Gateway(tmp_path, command=command, redis=server.url) as gateway:
        gateway.http.get("/health")
        gateway.http.get("/jobs/1/events?token=sesame")
        wait_until(lambda: '"name": "GET /jobs/{id}/events"' in gateway.log())
    assert gateway.log().count('"kind": ') == 1
    assert "sesame" not in gateway.log()


def test_with_tracing_off_neither_our_spans_nor_an_exporter_is_imported(standin_stack):
    """redis-py imports the rest of OpenTelemetry wherever it is installed."""
    program = """if True:
        import sys, tokenspool, tokenspool.worker.delivery.dispatcher as dispatcher
        tokenspool.Client(sys.argv[1], "standin").submit({"prompt": "Hi"}).result()
        ours = {"tokenspool.worker.delivery.traces"}
        ours.add("opentelemetry.exporter.otlp.proto.http.trace_exporter")
        print(dispatcher.start_tracing("worker"), not ours.isdisjoint(sys.modules))
    """
    command = [sys.executable, "-c", program, standin_stack.url]
    assert subprocess.check_output(command, text=True) == "None False\n"
