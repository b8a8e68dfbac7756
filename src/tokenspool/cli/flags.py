"""Command-line flags made from pydantic models, so that each field is declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_type_hints

import typer

from tokenspool.schemas.settings import Settings, variable
from tokenspool.schemas.submission import SubmitOptions, check_options

Command = Callable[..., None]


def flag(name: str, kind: object, default: object, option: object) -> inspect.Parameter:
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def as_flags(
    parameter: str, flags: list[inspect.Parameter], gather: Callable[[dict[str, Any]], object]
) -> Callable[[Command], Command]:
    """Show Typer `flags` in place of a command's `parameter`, which `gather` makes of them."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            given = {each.name: arguments.pop(each.name) for each in flags}
            command(**arguments, **{parameter: gather(given)})

        signature = inspect.signature(command)
        shown = [each for each in signature.parameters.values() if each.name != parameter] + flags
        wrapper.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in shown}
        return wrapper

    return decorate


def settings_flags(parameter: str, settings: type[Settings]) -> Callable[[Command], Command]:
    """One flag, and one variable, per setting."""
    flags = []
    for name, field in settings.model_fields.items():
        spelling = [f"--{name.replace('_', '-')}"] if name.startswith("no_") else []  # No --no-no-.
        option = typer.Option(
            *spelling, help=field.description, envvar=variable(field.title or name)
        )
        flags.append(flag(name, field.annotation, field.default, option))
    return as_flags(parameter, flags, settings.read)


def submit_flags(command: Command) -> Command:
    """Replace a Typer command's `submit_options` with one flag for each."""

    flags = []
    for name, kind in get_type_hints(SubmitOptions).items():
        _, field = get_args(SubmitOptions.__annotations__[name])
        flags.append(flag(name, kind, None, typer.Option(help=field.description)))
    return as_flags("submit_options", flags, check_options)(command)
