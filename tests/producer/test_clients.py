"""`Client` and `AsyncClient`, on real workers whose engine's text is known beforehand."""

import asyncio
import copy
import itertools
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import standin
from support.stack import DURABLE, RedisServer, free_port, wait_until
from tests.producer.support import job_ids
from tokenspool import (
    AsyncClient,
    Client,
    InvalidJob,
    Job,
    JobConflict,
    JobFailed,
    JobTimeout,
    RedisUnreachable,
    SetupError,
    UnknownJob,
)


def job(seed, tokens=8):
    return Job(prompt="a", seed=seed, max_tokens=tokens)


@pytest.fixture
def client(fast_stack):
    with Client(fast_stack.url, fast_stack.model) as client:
        yield client


def test_a_stream_goes_on_from_any_cursor_and_agrees_with_the_result(client):
    handle = client.submit(job(1), id="story: {1} * é")
    chunks = list(handle.stream())
    assert [chunk.seq for chunk in chunks] == list(range(1, 9))
    again = client.job("story: {1} * é")
    assert "".join(chunk.text for chunk in chunks) == again.result().text == standin.text(1, 8)
    assert list(again.stream(after=5)) == chunks[5:]
    assert list(again.stream(after="5-0")) == list(again.stream(after=b"5-0")) == chunks[5:]
    assert list(again.stream(after=8)) == []
    for cursor in (-1, 2**63, "5-", "$"):
        with pytest.raises(ValueError, match="a cursor like"):
            next(again.stream(after=cursor))
    assert again.result(timeout=0).logprobs is None
    assert "logprobs" not in again.result().model_dump()


def test_an_id_names_one_job(client):
    assert client.submit(job(1), id="once").result() == client.submit(job(1), id="once").result()
    with pytest.raises(JobConflict):
        client.submit(job(2), id="once")


def test_a_wait_on_an_unknown_or_released_id_ends_at_once(client):
    handle = client.submit(job(1))
    handle.result()
    assert (handle.release(), handle.status()) == ("done", "unknown")
    with pytest.raises(UnknownJob):
        handle.result(timeout=1)
    with pytest.raises(UnknownJob):
        next(client.job("never").stream(timeout=1))


def test_a_timeout_says_whether_the_job_is_queued_or_running(client):
    waiting, running = client.submit(job(1), model="unserved"), client.submit(Job(prompt="mute"))
    wait_until(lambda: running.status() == "running")
    with pytest.raises(JobTimeout, match=r"still queued after 0\.05 s"):
        waiting.result(timeout=0.05)
    with pytest.raises(TimeoutError, match="still running"):
        next(running.stream(timeout=0.05))
    assert (waiting.cancel(), running.cancel()) == ("queued", "running")
    assert running.result().finish_reason == "cancelled"


def test_result_raises_for_a_failed_job(client):
    with pytest.raises(JobFailed) as failure:
        client.submit(job(1), model="unserved", expires=0.01).result()
    assert failure.value.code == "expired"
    assert copy.copy(failure.value).result == failure.value.result  # As between processes.


def test_mistakes_are_named_and_harm_no_other_call(client, fast_stack):
    with pytest.raises(InvalidJob, match='did you mean "prompt"'):
        client.submit({"promt": "a"})
    with pytest.raises(InvalidJob, match="UTF-8"):
        client.submit(job(1), id="\ud83d")
    with Client(fast_stack.url) as nameless, pytest.raises(SetupError, match="name a model"):
        nameless.submit(job(1))
    with Client(f"redis://127.0.0.1:{free_port()}", "m") as lost, pytest.raises(RedisUnreachable):
        lost.submit(job(1))


def test_map_is_lazy_keeps_order_yields_failures_and_releases(client, fast_stack):
    before, taken = job_ids(fast_stack.redis), []

    def jobs():
        for n in range(60):
            taken.append(threading.get_ident())
            yield {"prompt": "a", "top_p": 7} if n == 3 else job(n, 12 - n % 12)

    for n, result in enumerate(client.map(jobs(), window=8)):
        assert len(taken) <= n + 8
        assert result.text == ("" if n == 3 else standin.text(n, 12 - n % 12))
        assert (result.error is not None) == (n == 3)
    assert taken == [threading.get_ident()] * 60
    assert job_ids(fast_stack.redis) == before


def test_async_map_takes_an_endless_async_iterable_and_cancels_what_is_left(server, start_worker):
    start_worker(server)

    async def jobs():
        for n in itertools.count():
            yield job(n) if n < 5 else Job(prompt="mute")

    async def first_five():
        async with AsyncClient(server.url, "fast") as client:
            results = client.map(jobs(), window=10)
            return [(await anext(results)).text for _ in range(5)]

    assert asyncio.run(first_five()) == [standin.text(n, 8) for n in range(5)]
    assert not job_ids(server.redis)


def test_leaving_a_map_cancels_what_is_left(client, fast_stack):
    before = job_ids(fast_stack.redis)
    results = client.map([job(1), *[Job(prompt="mute")] * 5])
    next(results)
    results.close()
    assert wait_until(lambda: job_ids(fast_stack.redis) == before)


def test_samples_differ_and_repeat_with_a_seed(client):
    texts = [result.text for result in client.sample(job(5), 4)]
    assert (texts[0], len(set(texts))) == (standin.text(5, 8), 4)
    assert [result.text for result in client.sample(job(5), 4)] == texts
    assert not set(texts) & {result.text for result in client.sample(job(6), 4)}


def test_two_thousand_streams_on_one_client_lose_nothing_on_five_connections(server, start_worker):
    async def follow(handle):
        return [(chunk.seq, chunk.text) async for chunk in handle.stream()]

    async def follow_all():
        async with AsyncClient(f"{server.url}?client_name=reader", "fast") as client:
            handles = await asyncio.gather(*(client.submit(job(n, 6)) for n in range(2000)))
            streams = asyncio.gather(*map(follow, handles))
            await asyncio.to_thread(start_worker, server, max_jobs=256, step_seconds=0.01)
            return await streams, [each["name"] for each in server.redis.client_list()]

    streams, connections = asyncio.run(follow_all())
    assert 1 <= connections.count("reader") <= 5
    for seed, stream in enumerate(streams):
        assert [seq for seq, _ in stream] == [1, 2, 3, 4, 5, 6]
        assert "".join(text for _, text in stream) == standin.text(seed, 6)
    assert not server.redis.keys("tokenspool:wake:*")


def test_readers_of_one_job_at_different_cursors_each_get_their_own_chunks(fast_stack):
    async def read_all():
        async with AsyncClient(fast_stack.url, "fast") as client:
            handle = await client.submit(job(3, 40))

            async def seqs(after):
                return [chunk.seq async for chunk in handle.stream(after)]

            return await asyncio.gather(*map(seqs, (0, 0, 1, 17, 39)))

    assert asyncio.run(read_all()) == [list(range(n + 1, 41)) for n in (0, 0, 1, 17, 39)]


def test_a_new_reader_interrupts_a_read_that_is_blocked_on_others(server, monkeypatch):
    monkeypatch.setattr("tokenspool.producer.client.wire.streams.BLOCK_MS", 600_000)
    monkeypatch.setattr("tokenspool.producer.client.wire.link.STATUS_EVERY", 600)

    def blocked():
        return server.redis.info("clients")["blocked_clients"]

    with ThreadPoolExecutor() as pool, Client(f"{server.url}?socket_timeout=600", "m") as client:
        for count in (1, 2, 3):
            pool.submit(client.submit(job(1)).result)
            wait_until(lambda: blocked() == count)  # noqa: B023
        handle = client.submit(job(1))
        late = pool.submit(handle.result)
        wait_until(lambda: server.redis.keys("tokenspool:wake:*"))
        handle.cancel()
        assert late.result(timeout=60).finish_reason == "cancelled"


def test_a_stream_rides_out_a_cut_connection_and_a_redis_restart(tmp_path, start_worker):
    with RedisServer(tmp_path / "redis", *DURABLE) as server, Client(server.url, "fast") as client:
        start_worker(server, step_seconds=0.01)
        text = ""
        for chunk in client.submit(job(9, 80)).stream(timeout=120):
            text += chunk.text
            if chunk.seq == 5:
                server.redis.client_kill_filter(_type="normal", skipme=True)
            elif chunk.seq == 20:
                server.stop()
                threading.Timer(0.3, server.start).start()
        assert text == standin.text(9, 80)


def test_waiters_learn_that_their_job_is_unknown_when_redis_comes_back_empty(server):
    with ThreadPoolExecutor() as pool, Client(server.url, "fast") as client:
        handle = client.submit(job(1))
        waits = [pool.submit(handle.result), pool.submit(list, handle.stream())]
        server.stop()
        server.start()
        for wait in waits:
            assert isinstance(wait.exception(timeout=120), UnknownJob)


def test_a_client_gives_up_after_its_patience_and_works_again_later(server):
    with Client(server.url, "fast", patience=0.2) as client:
        handle = client.submit(job(1))
        server.stop()
        with pytest.raises(RedisUnreachable):
            handle.result()
        server.start()
        assert client.submit(job(1)).status() == "queued"


def test_threads_and_forked_children_share_a_client(client):
    def text(seed):
        return "".join(chunk.text for chunk in client.submit(job(seed)).stream())

    def in_child(seed):
        with client:
            assert text(seed) == standin.text(seed, 8)

    slow = client.submit(job(99, 300))
    with ThreadPoolExecutor(16) as pool:
        parent = pool.submit(slow.result)
        assert list(pool.map(text, range(40))) == [standin.text(n, 8) for n in range(40)]
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=in_child, args=(n,)) for n in range(3)]
        for child in children:
            child.start()
        for child in children:
            child.join(120)
        assert [child.exitcode for child in children] == [0, 0, 0]
        assert parent.result().text == standin.text(99, 300)


def test_the_sync_client_works_inside_a_running_loop_as_in_a_notebook(client):
    async def cell():
        return client.submit(job(4)).result().text

    assert asyncio.run(cell()) == standin.text(4, 8)


def test_map_asks_for_few_chunks_and_submit_for_all_unless_told(server):
    with Client(server.url, "fast") as client, ThreadPoolExecutor(1) as pool:
        client.submit(job(1), id="streamed")
        mapped = pool.submit(list, client.map([job(2)]))
        [id] = wait_until(lambda: job_ids(server.redis) - {"streamed"})
        ids = id, "streamed", client.submit(job(3), interval=0.5).id
        intervals = [server.redis.hget(f"tokenspool:job:{each}", "interval") for each in ids]
        client.job(id).cancel()
        assert [result.finish_reason for result in mapped.result()] == ["cancelled"]
    assert intervals == [b"2000", None, b"500"]
