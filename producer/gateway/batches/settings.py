"""The limits on files and batches. This file must import without the `gateway` extra."""

from pydantic import Field

from tokenspool.producer.client.wire.bulk import DEFAULT_WINDOW
from tokenspool.schemas.settings import Settings


class BatchSettings(Settings):
    max_file_bytes: int = Field(
        default=200 * 2**20, ge=1, description="The largest upload to /v1/files."
    )
    max_stored_bytes: int = Field(
        default=2 * 2**30,
        ge=0,
        lt=2**53,
        description="Refuse an upload that would bring all files in Redis past this size.",
    )
    file_retention: int = Field(
        default=30 * 86_400,
        ge=1,
        le=10**9,
        description="Seconds that a file, or a batch that has ended, is kept.",
    )
    max_batch_lines: int = Field(
        default=50_000, ge=1, le=10**8, description="The most requests in one batch."
    )
    batch_window: int = Field(
        default=DEFAULT_WINDOW,
        ge=1,
        le=10**6,
        description="Jobs of one batch that are queued or running at once.",
    )
