"""How the gateway listens, and whom it lets in. It must import without the `gateway` extra."""

import re
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import Settings
from tokenspool.schemas.submission import is_name


class GatewaySettings(Settings):
    host: str = Field(default="127.0.0.1", description="The address to bind.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 picks a free one.")
    metrics_port: int | None = Field(
        default=None,
        ge=1,
        le=65535,
        title="gateway_metrics_port",  # A worker in the same container has TOKENSPOOL_METRICS_PORT.
        description="Serve /metrics on this port too, with no key.",
    )
    data_dir: Path | None = Field(
        default=None, description="A private Redis's data; by default in ~/.local/share/tokenspool."
    )
    api_key: str | None = Field(default=None, description="Require a key; this one is an admin's.")
    no_auth: bool = Field(default=False, description="With no key, serve beyond loopback anyway.")
    allow_host: list[str] = Field(
        default=[], description="With no key, answer to this name besides localhost. Repeatable."
    )
    allow_origin: list[str] = Field(
        default=[], description="Let pages of this origin call the gateway (CORS). Repeatable."
    )
    reasoning: bool = Field(
        default=False, description="Put thinking in reasoning_content, unless a chat declines."
    )
    expect_model: list[str] = Field(
        default=[], description="Queue this model's jobs even if it never had a worker. Repeatable."
    )
    response_retention: int = Field(
        default=7 * 86_400,
        ge=1,
        le=10**9,
        description="Seconds that a stored response is kept, after the last that follows it.",
    )
    max_response_bytes: int = Field(
        default=2**30,
        ge=0,
        lt=2**53,
        description="Refuse to store a response once all in Redis take this many bytes.",
    )

    @property
    def origins(self) -> list[str]:
        return [origin.rstrip("/") for origin in self.allow_origin]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            rule = "must be printable ASCII with no space, and not empty"
            raise SetupError(f"--api-key, or TOKENSPOOL_API_KEY, {rule}")
        for name in self.expect_model:
            if not (name.isprintable() and is_name(name)):
                raise SetupError(f"--expect-model takes a model's name, not {name!r:.80}")
        if self.metrics_port == self.port:
            raise SetupError("--metrics-port needs no key, so it must be another than --port")
        return self
