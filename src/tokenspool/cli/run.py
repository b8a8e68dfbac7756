"""`tokenspool run`."""

import asyncio
import gc
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenspool.cli.flags import settings_flags, submit_flags
from tokenspool.cli.job_flags import job_flags, refuse_typed_newline
from tokenspool.cli.options import ChatOption, ModelOption, RedisOption, SystemOption
from tokenspool.producer.client.wire.bulk import DEFAULT_WINDOW
from tokenspool.producer.run.image_cells import ImageColumn
from tokenspool.producer.run.job_builder import JobBuilder
from tokenspool.producer.run.progress import Progress
from tokenspool.producer.run.readers.record import Input
from tokenspool.producer.run.readers.source import Spelling, open_source
from tokenspool.producer.run.running import MAX_SAMPLES, Options, running
from tokenspool.producer.run.template import template_from
from tokenspool.producer.run.writers.output import Stream
from tokenspool.producer.terminal import json_line, tell
from tokenspool.schemas.codec import job_fields
from tokenspool.schemas.settings import EngineSettings
from tokenspool.schemas.submission import SubmitOptions


@settings_flags("settings", EngineSettings)
@submit_flags
@job_flags("kind", "prompt_name", "dimensions", "truncate")
def run(
    jobs: Annotated[
        Path,
        typer.Argument(
            help="JSON Lines, JSON, CSV, TSV, Parquet or a folder of it; - for standard input."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="Results: .jsonl, .parquet or .csv. The same file again resumes."
        ),
    ] = None,
    model: ModelOption = None,
    redis: RedisOption = None,
    template: Annotated[
        str | None, typer.Option(help="Build each prompt from columns: 'Is this spam? {text}'.")
    ] = None,
    template_file: Annotated[Path | None, typer.Option(help="Read --template from a file.")] = None,
    image_column: Annotated[
        str | None,
        typer.Option(help="Show each row's image: a path from the input file, or bytes."),
    ] = None,
    parse_json: Annotated[
        bool, typer.Option("--parse-json", help="Add each row's JSON as `parsed`, as a table does.")
    ] = False,
    prefix: Annotated[str, typer.Option(help="Put this before the result columns' names.")] = "",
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
    submit_options: SubmitOptions,
    settings: EngineSettings,
) -> None:
    """Run a file of jobs, and write one result per row. Job fields are the rows' defaults."""
    refuse_typed_newline("--template", template, "use --template-file")
    filler = template_from(template, template_file, bool(image_column))
    images = ImageColumn(image_column, jobs) if image_column else None
    builder = JobBuilder(model or None, fields, submit_options, filler, chat, system, n, images)
    output = None if str(output) == "-" else output
    options = Options(output, redis, settings, window, retry_failed, parse_json, prefix)
    with open_source(jobs, Spelling(encoding, delimiter, not no_quotes)) as source:
        options.check(source, builder)
        bar = sys.stderr.isatty() and not (output is None and sys.stdout.isatty())
        progress = Progress(source.name, builder.survey(source), "terminal" if bar else "lines")
        if dry_run:
            raise typer.Exit(_check_rows(source, builder))
        readers = [] if output else [Stream(sys.stdout.buffer)]
        handler = signal.signal(signal.SIGTERM, _as_ctrl_c)
        try:
            with running(source, builder, options, progress, readers) as work:
                if work:
                    gc.set_threshold(50_000)  # Or the window's rows are walked again and again.
                    asyncio.run(work)
        except KeyboardInterrupt:
            advice = ". The same command resumes" if output else ""
            tell(f"Interrupted: {progress.summary()}{advice}")
            raise typer.Exit(130) from None
        except BrokenPipeError:  # As after `| head`.
            raise typer.Exit(141) from None
        finally:
            signal.signal(signal.SIGTERM, handler)
    tell(progress.summary())
    raise typer.Exit(1 if progress.failed else 0)


def _as_ctrl_c(*_: object) -> None:
    """While the rows run, it is asyncio's handler that ends them in good order."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)


def _check_rows(source: Input, builder: JobBuilder) -> int:
    good = bad = 0
    for row in builder.rows(source):
        if row.refusal:
            bad += 1
            tell(f"{source.name} {row.place}: {row.refusal['error']['message']}")
        elif (good := good + 1) == 1:
            sys.stdout.buffer.write(json_line(job_fields(row.jobs[0])))
    tell(f"{good:,} of {good + bad:,} rows are valid; nothing was run")
    return 1 if bad else 0
