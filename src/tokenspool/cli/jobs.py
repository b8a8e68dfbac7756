"""`tokenspool jobs`, `retry` and `cancel`."""

from collections.abc import Callable
from typing import Annotated

import typer

from tokenspool.cli.options import JsonLinesOption, ServerOption
from tokenspool.cli.report import print_outcome, print_rows
from tokenspool.producer.client.async_client import DEFAULT_URL
from tokenspool.producer.client.sync_client import Client, Handle
from tokenspool.producer.terminal import ERROR_PREFIX, tell
from tokenspool.schemas.errors import InvalidJob, QueueFull, SetupError, UnknownJob
from tokenspool.schemas.ledger.reports import State

IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Jobs' ids.")]
StateOption = Annotated[State | None, typer.Option(help="Only jobs in this state.")]
GroupOption = Annotated[str | None, typer.Option(help="Only this group's jobs.")]
TenantOption = Annotated[str | None, typer.Option(help="Only this tenant's jobs.")]
ModelFilter = Annotated[str | None, typer.Option(help="Only this model's jobs.")]

_COLUMNS = ("id", "model", "state", "group", "tenant", "priority", "age", "error")


def jobs(
    state: StateOption = None,
    group: GroupOption = None,
    tenant: TenantOption = None,
    model: ModelFilter = None,
    as_json: JsonLinesOption = False,
    redis: ServerOption = DEFAULT_URL,
) -> None:
    """List the queued, running and failed jobs. A job's age is in seconds."""
    with Client(redis, patience=0) as client:
        found = client.jobs(state=state, group=group, tenant=tenant, model=model)
        print_rows((job.as_json() for job in found), _COLUMNS, as_json, "no such jobs")


def retry(
    ids: IdsArgument = None,
    failed: Annotated[bool, typer.Option("--failed", help="All failed jobs that match.")] = False,
    group: GroupOption = None,
    tenant: TenantOption = None,
    model: ModelFilter = None,
    as_json: JsonLinesOption = False,
    redis: ServerOption = DEFAULT_URL,
) -> None:
    """Run failed jobs again, from their start and under their ids."""
    if bool(ids) == failed or (ids and (group, tenant, model) != (None, None, None)):
        raise SetupError("give either jobs' ids, or --failed with any of the filters")

    def retry_one(handle: Handle) -> tuple[dict[str, object], str]:
        if not handle.retry():
            raise InvalidJob(f"job {handle.id!r} has not failed, so it was not run again")
        return {"status": "queued"}, "queued again"

    with Client(redis, patience=0) as client:
        if ids:
            return _for_each(ids, client, retry_one, as_json)
        count, refused, cause = client.retry(group=group, tenant=tenant, model=model)
    print_outcome({"retried": count, "refused": refused}, f"retried {_jobs(count)}", as_json)
    if refused:
        tell(f"left {_jobs(refused)} as failed, for a later retry: {cause}")
        raise typer.Exit(1)
    return None


def cancel(
    ids: IdsArgument = None,
    state: StateOption = None,
    group: GroupOption = None,
    tenant: TenantOption = None,
    model: ModelFilter = None,
    as_json: JsonLinesOption = False,
    redis: ServerOption = DEFAULT_URL,
) -> None:
    """End jobs that are queued or running: those with these ids, or all that match."""
    if bool(ids) == any(each is not None for each in (state, group, tenant, model)):
        raise SetupError("give either jobs' ids, or any of --group, --tenant, --model and --state")

    def cancel_one(handle: Handle) -> tuple[dict[str, object], str]:
        if (before := handle.cancel()) == "unknown":
            raise UnknownJob(f"job {handle.id!r} is unknown")
        return {
            "status": before
        }, "already done" if before == "done" else f"cancelled; it was {before}"

    with Client(redis, patience=0) as client:
        if ids:
            return _for_each(ids, client, cancel_one, as_json)
        count = client.cancel(state=state, group=group, tenant=tenant, model=model)
    return print_outcome({"cancelled": count}, f"cancelled {_jobs(count)}", as_json)


def _for_each(
    ids: list[str],
    client: Client,
    act: Callable[[Handle], tuple[dict[str, object], str]],
    as_json: bool,
) -> None:
    """One job's error does not keep the command from the others."""
    status = 0
    for id in ids:
        try:
            outcome, words = act(client.job(id))
        except (InvalidJob, QueueFull, UnknownJob) as error:
            tell(f"{ERROR_PREFIX}{error}")
            status = 2
        else:
            print_outcome({"id": id} | outcome, f"{id}: {words}" if ids[1:] else words, as_json)
    raise typer.Exit(status)


def _jobs(count: int) -> str:
    return f"{count:,} job" + "s" * (count != 1)
