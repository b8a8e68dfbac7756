"""`tokenspool keys` and `tokenspool usage`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict, fields
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

import typer
from pydantic import ValidationError

from tokenspool.cli.flags import as_flags, flag
from tokenspool.cli.options import JsonLinesOption, ServerOption
from tokenspool.cli.report import print_outcome, print_rows
from tokenspool.producer.client.async_client import DEFAULT_URL, AsyncClient
from tokenspool.producer.client.tenants import USAGE_DAYS, Tenants
from tokenspool.schemas.faults import invalid
from tokenspool.schemas.ledger.reports import Usage
from tokenspool.schemas.submission import Priority, check_options
from tokenspool.schemas.tenants import Limits, digest_of, key_id

T = TypeVar("T")

NameArgument = Annotated[str, typer.Argument(help="The tenant's name.")]

keys = typer.Typer(
    help="Make, list and revoke tenants' keys for the gateway.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _changes(given: dict[str, Any]) -> dict[str, Any]:
    changes = {name: value for name, value in given.items() if value not in (None, [])}
    try:
        Limits.model_validate(changes)
    except ValidationError as error:
        raise invalid(error) from None
    return changes


def _limit_flag(name: str, kind: object, spelling: str, help: str) -> Any:
    return flag(name, kind, None, typer.Option(spelling, help=help))


_limit_flags = as_flags(
    "changes",
    [
        _limit_flag("priority", Priority | None, "--priority", "The highest that it may ask for."),
        _limit_flag("max_jobs", int | None, "--max-jobs", "The most jobs, queued and running."),
        _limit_flag("tokens_per_day", int | None, "--tokens-per-day", "Of prompts and outputs."),
        _limit_flag("models", list[str] | None, "--model", "It may use only these. Repeatable."),
    ],
    _changes,
)


@keys.command()
@_limit_flags
def add(
    name: NameArgument,
    admin: Annotated[bool, typer.Option("--admin", help="It sees every tenant's work.")] = False,
    as_json: JsonLinesOption = False,
    redis: ServerOption = DEFAULT_URL,
    *,
    changes: dict[str, Any],
) -> None:
    """Make a key and print its secret, which is shown only once. Gateways then require a key.

    A tenant's keys share its limits. By default it has none, but for the priority `normal`.
    """
    check_options({"tenant": name})
    secret = _with_tenants(redis, lambda tenants: tenants.add_key(name, admin, changes))
    print_outcome({"tenant": name, "id": key_id(digest_of(secret)), "key": secret}, secret, as_json)


@keys.command("set")
@_limit_flags
def set_limits(
    name: NameArgument,
    reset: Annotated[bool, typer.Option("--reset", help="Lift the limits not given.")] = False,
    redis: ServerOption = DEFAULT_URL,
    *,
    changes: dict[str, Any],
) -> None:
    """Change a tenant's limits. Its keys stay as they are."""
    _with_tenants(redis, lambda tenants: tenants.change_limits(name, changes, reset))


@keys.command("list")
def list_keys(as_json: JsonLinesOption = False, redis: ServerOption = DEFAULT_URL) -> None:
    """List the keys, with their tenants' limits, unfinished jobs and tokens today."""

    async def described(tenants: Tenants) -> list[dict[str, Any]]:
        found = await tenants.keys()
        return [
            {
                "tenant": key.tenant,
                "id": key.id,
                "admin": key.admin,
                "created": datetime.fromtimestamp(key.created, UTC).isoformat(),
                **standing,
            }
            for key, standing in zip(
                found, await tenants.standing([key.tenant for key in found]), strict=True
            )
        ]

    rows = _with_tenants(redis, described)
    print_rows(rows, [*rows[0]] if rows else [], as_json, "no keys")


@keys.command()
def revoke(
    name: NameArgument,
    id: Annotated[str | None, typer.Option(help="Only this key, as `keys list` names it.")] = None,
    as_json: JsonLinesOption = False,
    redis: ServerOption = DEFAULT_URL,
) -> None:
    """Revoke a tenant's keys, on every gateway at once. Its jobs go on; see `cancel --tenant`."""
    for key in _with_tenants(redis, lambda tenants: tenants.revoke(name, id)):
        print_outcome({"tenant": name, "id": key.id}, f"revoked {name}'s key {key.id}", as_json)


def usage(
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model's.")] = None,
    days: Annotated[
        int, typer.Option(min=1, max=USAGE_DAYS, help="The last days, in UTC. 1 is today.")
    ] = USAGE_DAYS,
    as_json: JsonLinesOption = False,
    redis: ServerOption = DEFAULT_URL,
) -> None:
    """Show the jobs that have ended and their tokens, by day, tenant and model."""
    rows = _with_tenants(redis, lambda tenants: tenants.usage(tenant, model, days))
    print_rows(map(asdict, rows), [each.name for each in fields(Usage)], as_json, "no usage")


def _with_tenants(url: str, work: Callable[[Tenants], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with AsyncClient(url, patience=0) as client:
            return await work(Tenants(client.link()))

    return asyncio.run(connected())
