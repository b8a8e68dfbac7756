"""How a worker takes part in a fleet. How it runs its model is in schemas/settings.py."""

from typing import Literal

from pydantic import Field

from tokenspool.schemas.settings import Settings


class WorkerSettings(Settings):
    redis: str = Field(
        default="redis://localhost:6379",
        description="A redis://, rediss://, unix://, sentinel:// or sentinels:// URL.",
    )
    name: str | None = Field(
        default=None, description="The name that jobs are submitted to; by default, --model."
    )
    max_queued: int = Field(
        default=1_000_000, ge=1, lt=2**53, description="Refuse jobs while this many are queued."
    )
    retention: float = Field(
        default=86_400, ge=1, le=1e9, description="Seconds that a finished job is kept."
    )
    max_attempts: int = Field(
        default=3, ge=1, le=1000, description="Fail a job once this many engines died on it alone."
    )
    lease: float = Field(
        default=5,
        ge=0.5,
        le=3600,
        description="Seconds after its last sign of life until other workers take its jobs over.",
    )
    step_timeout: int = Field(
        default=120, ge=2, description="Seconds that a step, or a server's next token, may take."
    )
    drain_seconds: float = Field(
        default=0,
        ge=0,
        le=1e9,
        description="After SIGTERM, seconds to finish jobs that no other worker could take over.",
    )
    metrics_port: int | None = Field(
        default=None, ge=1, le=65535, description="Serve /metrics and /health on this port."
    )
    metrics_host: str = Field(default="127.0.0.1", description="The address for --metrics-port.")
    events: bool = Field(default=False, description="Send Celery's events, as Flower asks for.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least that is logged."
    )

    @property
    def renewal_interval(self) -> float:
        """Several renewals fit in a lease, so that one that is late costs nothing."""
        return min(self.lease / 5, 1)
