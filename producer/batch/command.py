"""`tokenspool run`."""

import asyncio
import gc
import itertools
import math
import sqlite3
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenspool.producer.batch.constraints import warning_of_open_schemas
from tokenspool.producer.batch.file_run import FileRun
from tokenspool.producer.batch.output import Output, check_resumable, open_output
from tokenspool.producer.batch.progress import Progress
from tokenspool.producer.batch.recipe import Recipe
from tokenspool.producer.batch.record import Input
from tokenspool.producer.batch.source import Spelling, open_source
from tokenspool.producer.batch.template import Template
from tokenspool.producer.fields import job_flags, warn_of_typed_newlines
from tokenspool.producer.options import (
    ChatOption,
    ModelOption,
    RedisOption,
    SystemOption,
    redis_for,
    required,
)
from tokenspool.producer.terminal import json_line, tell
from tokenspool.producer.wire.bulk import DEFAULT_WINDOW
from tokenspool.producer.wire.link import Link
from tokenspool.schemas.errors import RedisUnreachable, SetupError
from tokenspool.schemas.flags import settings_flags
from tokenspool.schemas.settings import EngineSettings

MAX_SAMPLES = 10_000


@settings_flags("settings", EngineSettings)
@job_flags
def run(
    jobs: Annotated[
        Path,
        typer.Argument(help="JSON Lines, a JSON array, CSV, TSV or Parquet; - for standard input."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where results go. The same file again resumes."),
    ] = None,
    model: ModelOption = None,
    redis: RedisOption = None,
    template: Annotated[
        str | None, typer.Option(help="Build each prompt from columns: 'Is this spam? {text}'.")
    ] = None,
    chat: ChatOption = False,
    system: SystemOption = None,
    n: Annotated[
        int | None,
        typer.Option("--n", min=1, max=MAX_SAMPLES, help="Samples to draw for each row."),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run again the rows that failed last time.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check every row, and show the first job.")
    ] = False,
    window: Annotated[
        int, typer.Option(min=1, envvar="TOKENSPOOL_WINDOW", help="The most jobs in flight.")
    ] = DEFAULT_WINDOW,
    encoding: Annotated[str | None, typer.Option(help="If not Unicode: cp1252, shift_jis.")] = None,
    delimiter: Annotated[str | None, typer.Option(help="If not a comma, tab, ; or |.")] = None,
    no_quotes: Annotated[bool, typer.Option("--no-quotes", help="Quotes are plain text.")] = False,
    *,
    fields: dict[str, Any],
    settings: EngineSettings,
) -> None:
    """Run a file of jobs, and write one JSON line per row. Job fields are the rows' defaults."""
    warn_of_typed_newlines("--template", template)
    filler = None if template is None else Template(template)
    recipe = Recipe(model or None, fields, filler, chat, system, n)
    output = None if str(output) == "-" else output
    with open_source(jobs, Spelling(encoding, delimiter, not no_quotes)) as source:
        if output and source.holds(output):
            raise SetupError(f"-o names the input file, {output}; choose another")
        progress = Progress(source.name, recipe.survey(source))
        if dry_run:
            raise typer.Exit(_check_rows(source, recipe))
        try:
            with open_output(output) as results:
                check_resumable(results.journal, recipe.model, source.name, recipe.rows(source))
                file_run = FileRun(results, progress, window, retry_failed)
                _run_rows(file_run, source, recipe, results, progress, redis, settings)
        except KeyboardInterrupt:
            advice = ". The same command resumes" if output else ""
            tell(f"Interrupted: {progress.summary()}{advice}")
            raise typer.Exit(130) from None
        except BrokenPipeError:  # As after `| head`.
            raise typer.Exit(141) from None
        except RedisUnreachable:  # An OSError, but not of the disk.
            raise
        except (OSError, sqlite3.OperationalError) as error:
            raise SetupError(_unwritable(error, output)) from None
    tell(progress.summary())
    raise typer.Exit(1 if progress.failed else 0)


def _run_rows(
    file_run: FileRun,
    source: Input,
    recipe: Recipe,
    results: Output,
    progress: Progress,
    redis: str | None,
    settings: EngineSettings,
) -> None:
    todos = file_run.sift(warning_of_open_schemas(recipe.rows(source)))
    # Neither Redis nor a model is needed until some row has to run.
    if first := next(filter(None, todos), None):
        model = required(first.row.model)
        bar = sys.stderr.isatty() and not results.is_terminal
        with redis_for(redis, model, settings) as url, progress.live(bar):
            # A batch outlasts a laptop's sleep, but a private Redis never comes back.
            link = Link(url, patience=math.inf if redis else 0)
            results.begin(source.name)
            gc.set_threshold(50_000)  # Or the window's rows would be walked again and again.
            asyncio.run(
                file_run.run(itertools.chain([first], todos), link, None if redis else model)
            )
    results.finish()


def _check_rows(source: Input, recipe: Recipe) -> int:
    good = bad = 0
    for row in warning_of_open_schemas(recipe.rows(source)):
        if row.refusal:
            bad += 1
            tell(f"{source.name} {row.place}: {row.refusal['error']['message']}")
        elif (good := good + 1) == 1:
            sys.stdout.buffer.write(json_line(row.jobs[0].model_dump(exclude_defaults=True)))
    tell(f"{good:,} of {good + bad:,} rows are valid; nothing was run")
    return 1 if bad else 0


def _unwritable(error: OSError | sqlite3.Error, output: Path | None) -> str:
    if isinstance(error, sqlite3.Error):
        return f"cannot write the index in the temporary folder (TMPDIR): {error}"
    message = f"cannot write {output or 'the results'}: {error.strerror}"
    if output and not error.filename:  # Opening a file names it in the error; writing does not.
        message += "; mend that, and the same command resumes"
    return message
