"""The AFFINITY key of a chat, which sends its later turns to the worker that has its prefix."""

import hashlib

import msgpack

from tokenspool.schemas.job import Job


def affinity_of(job: Job, given: str | None = None) -> str | None:
    """`given` wins, and an empty one means none. Otherwise only a chat has a key.

    It is made of the messages up to the first user message, which every later turn repeats.
    """
    if given is not None or not job.messages:
        return given or None
    digest = hashlib.blake2b(digest_size=12)
    for message in job.messages:
        digest.update(msgpack.packb((message["role"], message.get("content"))))
        if message["role"] == "user":
            break
    return digest.hexdigest()
