"""`tokenspool status`."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tokenspool.cli.options import ServerOption
from tokenspool.producer.client.async_client import DEFAULT_URL
from tokenspool.producer.client.sync_client import Client, Handle
from tokenspool.producer.terminal import json_line, one_line
from tokenspool.schemas.errors import JobFailed, TokenspoolError
from tokenspool.schemas.ledger.overview import ModelOverview

_ENDING = {"finish_reason", "error", "prompt_tokens", "completion_tokens"}


def status(
    id: Annotated[str | None, typer.Argument(help="A job's id.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    redis: ServerOption = DEFAULT_URL,
) -> None:
    """Show each model's queue and workers, or how one job stands or ended."""
    report: dict[str, Any]
    with Client(redis, patience=0) as client:
        if id is None:
            with contextlib.suppress(TokenspoolError):  # A replica can only show them.
                client.expire_overdue()
            models = client.overview().values()
            report = {"models": [dataclasses.asdict(model) for model in models]}
            lines = [line for model in models for line in _describe(model)]
        else:
            report = _job(client.job(id))
            lines = [_outcome(report)]
    if as_json:
        sys.stdout.buffer.write(json_line(report))
    else:
        text = "\n".join(map(one_line, lines)) or "no workers and no jobs"
        sys.stdout.buffer.write(f"{text}\n".encode())


def _job(handle: Handle) -> dict[str, Any]:
    report = {"id": handle.id, "status": handle.status()}
    if report["status"] != "done":
        return report
    try:
        result = handle.result()
    except JobFailed as failure:
        result = failure.result
    return report | result.model_dump(include=_ENDING)


def _outcome(report: dict[str, Any]) -> str:
    if error := report.get("error"):
        return f"failed: {error['code']}: {error['message']}"
    return "cancelled" if report.get("finish_reason") == "cancelled" else str(report["status"])


def _describe(model: ModelOverview) -> Iterator[str]:
    yield model.model
    queued = f"  queued   {sum(model.queued.values()):,}"
    if model.oldest is not None:
        shares = ", ".join(f"{count:,} {name}" for name, count in model.queued.items() if count)
        queued += f" ({shares}); the oldest has waited {model.oldest:,.0f} s"
    yield queued
    resuming = f", and {model.resuming:,} waiting to be taken over" if model.resuming else ""
    yield f"  running  {model.running:,}{resuming}"
    if not model.workers:
        yield "  no worker serves it"
    for worker in model.workers:
        load = f"{worker.running}/{worker.max_jobs} jobs, KV cache {worker.kv_use:.0%} used"
        load += f", {worker.tokens_per_second:,.0f} tokens/s"
        engine = ", ".join(
            filter(None, (worker.device, worker.dtype, worker.quantize, worker.backend))
        )
        yield f"  worker   {worker.name} ({engine}): {load if worker.ready else 'not ready'}"
    for loading in model.loading:
        yield f"  worker   {loading.name}: loading the model, for {loading.seconds:,.0f} s"
