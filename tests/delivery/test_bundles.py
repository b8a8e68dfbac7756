"""Calls that are sent as one get the replies that they would get one by one."""

import asyncio

from redis.asyncio import Redis

from tokenspool.schemas import ledger
from tokenspool.schemas.errors import RedisFull
from tokenspool.schemas.ledger import keys
from tokenspool.schemas.ledger.bundles import Bundles

IDS = ["a", "b", "é\0{x}", "a", "", "x" * 2000]


def bundled(server, calls):
    async def execute():
        async with Redis.from_url(server.url, protocol=2) as redis:
            redis.response_callbacks.clear()
            return await ledger.execute_async(redis, calls)

    return asyncio.run(execute())


def comparable(replies):
    return [(type(each), str(each)) if isinstance(each, Exception) else each for each in replies]


def about(function, ids=IDS):
    return [ledger.call(function, id) for id in ids]


def test_replies_and_refusals_are_those_of_single_calls(server):
    calls = [ledger.submit("m", id, b"\xff\0", notify="n", interval=0.5) for id in IDS]
    calls += [ledger.submit("m", "a", b"other"), ledger.submit("m", "c", b"", priority="urgent")]
    calls += [ledger.submit("m", str(number), b"") for number in range(600)]
    calls += [*about("status"), *about("cancel"), ("PING",)]
    calls += [*(("XRANGE", keys.stream_key(id), 1, "+") for id in IDS), *about("release") * 2]

    def run(batches):
        server.redis.flushall()
        server.redis.hset("tokenspool:limits:m", "max_queued", 550)
        server.redis.config_resetstat()
        replies = [reply for batch in batches for reply in bundled(server, batch)]
        return comparable(replies), server.redis.info("commandstats")["cmdstat_fcall"]["calls"]

    ledger.load(server.redis)
    (expected, _), (replies, fcalls) = run([call] for call in calls), run([calls])
    assert replies == expected
    assert len({each[0] for each in replies if type(each) is tuple}) == 3
    assert fcalls == 4


def test_a_key_of_the_wrong_type_fails_its_own_call_alone(server):
    ledger.load(server.redis)
    server.redis.set("tokenspool:job:b", "spoilt")
    first, spoilt, *rest = bundled(server, about("status"))
    assert {first, *rest} == {b"unknown"}
    assert "WRONGTYPE" in str(spoilt)


def test_a_full_redis_refuses_only_new_jobs(server):
    ledger.execute(server.redis, [ledger.submit("m", id, b"") for id in "abcd"])
    server.redis.config_set("maxmemory", 1)
    refused = bundled(server, [ledger.submit("m", id, b"") for id in "efgh"])
    assert [type(each) for each in refused] == [RedisFull] * 4
    replies = bundled(server, about("cancel", "abcd") + about("release", "abcd"))
    assert replies == [b"queued"] * 4 + [b"done"] * 4


def test_large_streams_are_read_whole_but_not_in_one_call(server):
    ledger.load(server.redis)
    chunks = [bytes([number]) * 3 * 2**20 for number in range(6)]
    for number, chunk in enumerate(chunks):
        server.redis.xadd(keys.stream_key(number), {"chunk": chunk}, id="1-0")
    reads = [("XRANGE", keys.stream_key(number), 1, "+") for number in range(6)]
    assert bundled(server, reads) == [[[b"1-0", [b"chunk", chunk]]] for chunk in chunks]
    raw = server.redis.execute_command(*Bundles(reads).calls[0])
    assert len(raw) < 7 * 2**20
