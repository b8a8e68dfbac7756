"""A producer and reader with nothing but redis and msgpack, as docs/protocol.md describes one."""

import time
import uuid

import msgpack

from support.stack import wait_until


def fcall(redis, function, *arguments):
    return redis.fcall(f"tokenspool_{function}", 0, *arguments).decode()


def submit(redis, model, job, *options, id=None):
    """Returns the id. `job` is a map, or bytes to send as they are."""
    id = id or uuid.uuid4().hex
    payload = job if isinstance(job, bytes) else msgpack.packb(job)
    assert fcall(redis, "submit", model, id, payload, *options) == "queued"
    return id


def published(redis, id):
    """The chunks so far."""
    return [msgpack.unpackb(fields[b"chunk"]) for _, fields in redis.xrange(stream(id))]


def stream(id):
    return f"tokenspool:stream:{id}"


def wait_for_chunk(redis, id, after=0):
    wait_until(lambda: redis.xread({stream(id): f"{after}-0"}, count=1, block=1000))


def follow(redis, id, timeout=120):
    """All of a job's chunks, read as they come. Fails on a gap or a second ending."""
    chunks, deadline = [], time.monotonic() + timeout
    while not chunks or "finish_reason" not in chunks[-1]:
        assert time.monotonic() < deadline, f"{id} has not ended after {len(chunks)} chunks"
        reply = redis.xread({stream(id): f"{len(chunks)}-0"}, block=2000)
        assert reply or fcall(redis, "status", id) != "unknown"
        for entry, fields in reply[0][1] if reply else []:
            assert entry.decode() == f"{len(chunks) + 1}-0"
            chunks.append(msgpack.unpackb(fields[b"chunk"]))
    assert not any("finish_reason" in chunk for chunk in chunks[:-1])
    return chunks


def fold(chunks):
    folded = {"text": ""}
    for chunk in chunks:
        for key, value in chunk.items():
            if isinstance(value, str | list) and key in folded:
                folded[key] = folded[key] + value
            else:
                assert key not in folded, f"{key} was sent twice"
                folded[key] = value
    return folded


def result(redis, id):
    return fold(follow(redis, id))
