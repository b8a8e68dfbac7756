"""Redis comes back from an old dump while jobs are being read, and cuts them into other chunks."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import plain, standin
from support.checkpoints import SMOL
from support.gateway import Gateway, events
from support.stack import Worker, wait_until
from tests.producer.support import queued, spawn
from tokenspool import AsyncClient, Client, OutputChanged, UnknownJob
from tokenspool.producer.client.wire.seen import Seen

TEXT = "one two three four five six"


def cut(text, seed):
    """As chunks with a token for each character, and with seeded lengths."""
    rng, chunks = random.Random(seed), []
    while text:
        part, text = text[: (length := rng.randint(1, 6))], text[length:]
        chunks.append({"text": part, "token_ids": [*part.encode()], "token_counts": [len(part)]})
    chunks[0] |= {"prompt_tokens": 3, "prompt": "Go:"}
    chunks[-1] |= {"finish_reason": "length"}
    return chunks


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(), st.integers(0, 20)), max_size=4))
def test_however_often_a_stream_is_cut_anew_a_reader_gets_each_token_once(readings):
    seen, given_out = Seen("job"), []
    for seed, count in readings:
        seen.rewind()
        given_out += filter(None, map(seen.new_in, cut(TEXT, seed)[:-1][:count]))
    seen.rewind()
    given_out += filter(None, map(seen.new_in, cut(TEXT, 0)))
    whole = plain.fold(given_out)
    assert (whole["text"], bytes(whole["token_ids"]), whole["prompt"]) == (
        TEXT,
        TEXT.encode(),
        "Go:",
    )
    assert whole["token_counts"] == [len(chunk.get("text", "")) for chunk in given_out]


def hold(redis, chunks):
    """Make Redis hold a job with these chunks, as a failover behind a proxy could: unseen."""
    state = "done" if "finish_reason" in chunks[-1] else "running"
    at_once = redis.pipeline().delete(plain.stream("job"))
    at_once.hset("tokenspool:job:job", mapping={"state": state, "model": "m"})
    for seq, chunk in enumerate(chunks, 1):
        at_once.xadd(plain.stream("job"), {"chunk": msgpack.packb(chunk)}, id=f"{seq}-0")
    at_once.execute()


BEGUN = [{"text": each} for each in ("one", " two", " three")]
END = {"finish_reason": "stop"}


def test_a_stream_whose_cursor_is_past_the_new_end_gets_the_rest(server):
    hold(server.redis, BEGUN)
    with Client(server.url) as client:
        chunks = client.job("job").stream()
        texts = [next(chunks).text for _ in BEGUN]
        hold(server.redis, [{"text": TEXT} | END])
        [last] = chunks
    assert ("".join(texts) + last.text, last.finish_reason) == (TEXT, "stop")


@pytest.mark.parametrize("texts", [["one"], ["one", " too", " three", " four"]])
def test_a_stream_never_ends_well_on_another_text_than_it_gave(server, texts):
    hold(server.redis, BEGUN)
    with Client(server.url) as client, Gateway(server.folder, redis=server.url) as gateway:
        chunks = client.job("job").stream()
        with gateway.http.stream("GET", "/jobs/job/events") as response:
            sent = events(response)
            assert [next(chunks).text for _ in BEGUN] == [next(sent)[1]["text"] for _ in BEGUN]
            hold(server.redis, [*({"text": each} for each in texts), END])
            assert [*sent][-1][1]["error"]["code"] == "output_changed"
        with pytest.raises(OutputChanged):
            list(chunks)
        assert client.job("job").result().text == "".join(texts)


def test_a_done_job_without_its_chunks_is_an_error(cli, server):
    hold(server.redis, [END])
    server.redis.delete(plain.stream("job"))
    with Client(server.url) as client, pytest.raises(UnknownJob, match="lost chunks"):
        client.job("job").result()
    assert cli("tail", "job", "--redis", server.url).status == 2


def test_map_sends_the_jobs_again_that_redis_lost(server, start_worker):
    jobs = [{"prompt": "a", "seed": seed, "max_tokens": 3} for seed in range(5)]
    with Client(server.url, "fast") as client, ThreadPoolExecutor() as pool:
        texts = pool.submit(lambda: [result.text for result in client.map(jobs)])
        wait_until(lambda: queued(server) == len(jobs))
        server.stop()
        server.start()
        start_worker(server)
        assert texts.result(120) == [standin.text(seed, 3) for seed in range(5)]


def test_every_reader_has_the_right_text_after_redis_restarts_from_an_old_dump(server):
    """On a real worker, which cuts the lost chunks elsewhere when it makes them again."""
    job = {"prompt": "Once upon a time,", "max_tokens": 120, "ignore_eos": True, "seed": 3}
    redis, body = server.redis, job | {"model": "m"}

    async def stream_async():
        async with AsyncClient(server.url) as other:
            return "".join([chunk.text async for chunk in other.job("job").stream()])

    def stream_v1():
        with gateway.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as answer:
            lines = [line[6:] for line in answer.iter_lines() if line.startswith("data: {")]
        return "".join(json.loads(line)["choices"][0]["text"] for line in lines)

    def stream_events():
        with gateway.http.stream("GET", "/jobs/job/events") as answer:
            return "".join(chunk.get("text", "") for _, chunk in events(answer))

    def shortest():
        lengths = [redis.xlen(key) for key in redis.keys(plain.stream("*"))]
        return min(lengths) if len(lengths) == 3 else 0

    with (
        Worker(server, SMOL, name="m", threads=1) as worker,
        Gateway(server.folder, redis=server.url) as gateway,
        Client(server.url, "m") as client,
        ThreadPoolExecutor(8) as pool,
    ):
        handle = client.submit(job, id="job")
        readers = [
            lambda: handle.result().text,
            lambda: "".join(chunk.text for chunk in handle.stream()),
            lambda: asyncio.run(stream_async()),
            lambda: spawn("tail", "job", "--redis", server.url).communicate()[0],
            stream_events,
            stream_v1,
            lambda: gateway.http.post("/v1/completions", json=body).json()["choices"][0]["text"],
        ]
        texts = [pool.submit(each) for each in readers]
        wait_until(lambda: shortest() > 3)
        redis.save()
        saved = shortest()
        wait_until(lambda: shortest() > saved + 25)
        with worker.paused():
            server.stop()
            server.start()
            for key in redis.keys("tokenspool:job:*"):  # Make sure that the new chunks are longer.
                redis.hset(key, "interval", 100)
        got = [each.result(240).removesuffix("\n") for each in texts]
        assert got == [client.submit(job).result().text.removesuffix("\n")] * len(readers)


def test_a_cursor_of_a_chunk_that_redis_lost_is_seen_to_be_stale(server, start_worker):
    redis, job = server.redis, {"prompt": "a", "seed": 1, "max_tokens": 6}
    with Client(server.url, "fast") as client, Gateway(server.folder, redis=server.url) as gateway:
        handle = client.submit(job, id="job")
        redis.save()
        start_worker(server).wait_until(lambda: handle.status() == "done")
        lost = [chunk.cursor for chunk in handle.stream()]
        assert lost == [f"{seq}-0" for seq in range(1, 7)]
        server.stop()
        server.start()
        made_again = [chunk.cursor for chunk in handle.stream()]
        assert [chunk.seq for chunk in handle.stream(after=made_again[3])] == [5, 6]
        for stale in lost[3], 7:
            with pytest.raises(OutputChanged):
                list(handle.stream(after=stale))
        answer = gateway.http.get("/jobs/job/events", headers={"Last-Event-ID": lost[3]})
        assert [chunk["error"]["code"] for _, chunk in events(answer)] == ["output_changed"]
