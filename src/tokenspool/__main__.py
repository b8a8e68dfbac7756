"""The `tokenspool` command."""

import gc
import importlib
import os
import sys
from collections.abc import Callable
from typing import Annotated

from tokenspool.producer.terminal import ERROR_PREFIX, tell
from tokenspool.schemas.errors import SetupError, TokenspoolError

# Each command is the function, or the group, of its name in this module of cli/.
_COMMANDS = {
    "run": "run",
    "generate": "generate",
    "worker": "worker",
    "status": "status",
    "tail": "tail",
    "jobs": "jobs",
    "retry": "jobs",
    "cancel": "jobs",
    "serve": "serve",
    "keys": "tenants",
    "usage": "tenants",
}
# To a server, repeating one of these reads as "both". Elsewhere the last counts, as is usual.
_NOT_REPEATABLE = "--api-key", "--model", "--redis", "--engine-url"
_FILTERS = "--state", "--group", "--tenant", "--model"  # And so it does of a filter.


def main() -> None:
    try:
        if sys.argv[1:2] in (["serve"], ["worker"]):
            _refuse_repeats(sys.argv[2:], _NOT_REPEATABLE)
        elif sys.argv[1:2] in (["jobs"], ["retry"], ["cancel"]):
            _refuse_repeats(sys.argv[2:], _FILTERS)
        _application(sys.argv[1:2])()
    except TokenspoolError as error:
        tell(f"{ERROR_PREFIX}{error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # Already reported. Python would flush again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse_repeats(arguments: list[str], single: tuple[str, ...]) -> None:
    flags = [each.partition("=")[0] for each in arguments]
    for flag in single:
        if flags.count(flag) > 1:
            raise SetupError(f"{flag} was given twice, and takes one value")


def _application(first_argument: list[str]) -> Callable[[], object]:
    """Only the command at hand is imported: start-up is much of a short run's time."""
    # Modules are never garbage, so the collector is spared them: now, later, and at exit.
    gc.disable()
    import typer

    application = typer.Typer(
        name="tokenspool",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's tables cut long flags short.
    )

    def show_version(asked: bool) -> None:
        if asked:
            from importlib.metadata import version

            print(f"tokenspool {version('tokenspool')}")
            raise typer.Exit

    version_flag = typer.Option("--version", callback=show_version, help="Show the version.")

    @application.callback()
    def tokenspool(version: Annotated[bool, version_flag] = False) -> None:
        """Generation jobs in through Redis, token streams out."""

    for name in [name for name in first_argument if name in _COMMANDS] or _COMMANDS:
        module = importlib.import_module(f"tokenspool.cli.{_COMMANDS[name]}")
        if isinstance(command := getattr(module, name), typer.Typer):
            application.add_typer(command, name=name)
        else:
            application.command()(command)
    gc.freeze()
    gc.enable()
    return lambda: application(prog_name="tokenspool")


if __name__ == "__main__":
    main()
