"""The AFFINITY key of a chat, which sends its later turns to the worker that has its prefix."""

import hashlib

import msgpack

from tokenspool.schemas.job import Job
from tokenspool.schemas.pooling import AnyJob
from tokenspool.schemas.submission import SubmitOptions


def with_affinity(options: SubmitOptions, job: AnyJob) -> SubmitOptions:
    """A key that is given wins, and an empty one means none. Otherwise only a chat has a key.

    It is made of the messages up to the first user message, which every later turn repeats.
    """
    if "affinity" in options or not (isinstance(job, Job) and job.messages):
        return options
    digest = hashlib.blake2b(digest_size=12)
    for message in job.messages:
        digest.update(msgpack.packb((message["role"], message.get("content"))))
        if message["role"] == "user":
            break
    return {**options, "affinity": digest.hexdigest()}
