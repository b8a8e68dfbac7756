"""Jobs and chunks as msgpack."""

from collections.abc import Mapping, Sized
from typing import Any

import msgpack

from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.faults import MAX_DEPTH
from tokenspool.schemas.formats import FIRST_FORMAT, FORMAT
from tokenspool.schemas.job import MAX_JOB_BYTES, MODEL_DEFAULT_FIELDS, Job
from tokenspool.schemas.pooling import AnyJob, parse_any_job

SMALL_JOB_BYTES = 1024  # However its arrays nest, unpacking it allocates under 3 MB.
# One byte of a job can stand for 70 in memory, so its size alone does not bound its cost.
MAX_ITEMS, MAX_CONTAINERS, MAX_KEYS = 1_100_000, 250_000, 275_000
LARGE_JOB_BYTES = 2**16  # A smaller one cannot have that many.
TOO_MANY_ITEMS = (
    f"a job holds at most {MAX_ITEMS:,} items, in at most {MAX_CONTAINERS:,} lists and maps,"
    f" and at most {MAX_KEYS:,} in one map"
)


def job_fields(job: AnyJob, format: int = FORMAT) -> dict[str, Any]:
    """Only those that say something. A journal's keys are digests of these, in this order."""
    fields = job.model_dump(exclude_unset=True, exclude_defaults=True)
    if not isinstance(job, Job):
        return {"kind": job.kind, **fields}
    if format != FIRST_FORMAT:  # Here a neutral value overrides the model's own default.
        given = job.__pydantic_fields_set__
        fields |= {name: getattr(job, name) for name in MODEL_DEFAULT_FIELDS if name in given}
    return fields


def encode_job(job: AnyJob, format: int = FORMAT, **changes: object) -> bytes:
    try:
        payload: bytes = msgpack.packb(job_fields(job, format) | changes)
    except (TypeError, OverflowError) as error:
        raise InvalidJob(f"the job holds a value that msgpack cannot carry: {error}") from None
    if len(payload) > MAX_JOB_BYTES:
        raise InvalidJob(f"the job takes {len(payload):,} bytes; the limit is {MAX_JOB_BYTES:,}")
    return payload


def decode_job(payload: bytes) -> AnyJob:
    return parse_any_job(unpack_job(payload), large=len(payload) > LARGE_JOB_BYTES)


def unpack_job(payload: bytes) -> Any:
    """Whatever it holds, not yet validated."""
    try:
        # Unpacking allocates each array at its declared length, up to the payload's. Skipping
        # allocates nothing, and shows first that everything declared is really there.
        if len(payload) > SMALL_JOB_BYTES:
            skipper = msgpack.Unpacker(max_buffer_size=len(payload))
            skipper.feed(payload)
            skipper.skip()
        limits = _limits() if len(payload) > LARGE_JOB_BYTES else {}
        return msgpack.unpackb(payload, strict_map_key=False, **limits)
    except InvalidJob:
        raise
    except msgpack.StackError:
        raise InvalidJob(f"the job nests more than {MAX_DEPTH} deep") from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        if "exceeds max_" in cause:
            raise InvalidJob(TOO_MANY_ITEMS) from None
        raise InvalidJob(f"the job is not valid msgpack: {cause}") from None


def _limits() -> dict[str, Any]:
    """For `unpackb`, which then gives up as soon as the job has too many items."""
    containers = items = 0

    def count(container: Sized) -> Sized:
        nonlocal containers, items
        containers, items = containers + 1, items + len(container)
        if containers > MAX_CONTAINERS or items > MAX_ITEMS:
            raise InvalidJob(TOO_MANY_ITEMS)
        return container

    lengths = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_KEYS}
    return lengths | {"list_hook": count, "object_hook": count}


def encode_chunk(chunk: Mapping[str, Any]) -> bytes:
    packed: bytes = msgpack.packb(chunk, use_single_float=True)
    return packed


def decode_chunk(packed: bytes) -> dict[str, Any]:
    chunk: dict[str, Any] = msgpack.unpackb(packed)
    return chunk
