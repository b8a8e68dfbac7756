"""Jobs and chunks as msgpack."""

from collections.abc import Mapping
from typing import Any

import msgpack

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import MAX_DEPTH, MAX_JOB_BYTES, Job, parse_job

SMALL_JOB_BYTES = 1024  # However its arrays nest, unpacking it allocates under 3 MB.


def encode_job(job: Job, **changes: object) -> bytes:
    """Defaults are left out, so that a worker of an earlier release knows every field sent."""
    try:
        fields = job.model_dump(exclude_unset=True, exclude_defaults=True)
        payload: bytes = msgpack.packb(fields | changes)
    except (TypeError, OverflowError) as error:
        raise InvalidJob(f"the job holds a value that msgpack cannot carry: {error}") from None
    if len(payload) > MAX_JOB_BYTES:
        raise InvalidJob(f"the job takes {len(payload):,} bytes; the limit is {MAX_JOB_BYTES:,}")
    return payload


def decode_job(payload: bytes) -> Job:
    return parse_job(unpack_job(payload))


def unpack_job(payload: bytes) -> Any:
    """Whatever it holds, not yet validated."""
    try:
        # Unpacking allocates each array at its declared length, up to the payload's. Skipping
        # allocates nothing, and shows first that everything declared is really there.
        if len(payload) > SMALL_JOB_BYTES:
            skipper = msgpack.Unpacker(max_buffer_size=len(payload))
            skipper.feed(payload)
            skipper.skip()
        return msgpack.unpackb(payload, strict_map_key=False)
    except msgpack.StackError:
        raise InvalidJob(f"the job nests more than {MAX_DEPTH} deep") from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        raise InvalidJob(f"the job is not valid msgpack: {cause}") from None


def encode_chunk(chunk: Mapping[str, Any]) -> bytes:
    packed: bytes = msgpack.packb(chunk, use_single_float=True)
    return packed


def decode_chunk(packed: bytes) -> dict[str, Any]:
    chunk: dict[str, Any] = msgpack.unpackb(packed)
    return chunk
