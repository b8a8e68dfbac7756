"""`tokenspool.run`: the command as a function."""

import inspect
import os
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tokenspool.producer.client.wire.bulk import DEFAULT_WINDOW
from tokenspool.producer.run.fields import FIELDS
from tokenspool.producer.run.image_cells import ImageColumn
from tokenspool.producer.run.job_builder import JobBuilder
from tokenspool.producer.run.progress import Progress, Style
from tokenspool.producer.run.readers.objects import open_objects
from tokenspool.producer.run.readers.record import Input
from tokenspool.producer.run.readers.source import Spelling, open_source
from tokenspool.producer.run.result_queue import THREAD_NAME, ResultQueue, in_background
from tokenspool.producer.run.running import MAX_SAMPLES, Options, running
from tokenspool.producer.run.template import template_from
from tokenspool.producer.terminal import tell
from tokenspool.schemas.errors import InvalidJob, SetupError
from tokenspool.schemas.job import PROMPT_FIELDS, parse_job
from tokenspool.schemas.json_schema import schema_of
from tokenspool.schemas.pooling import INPUT_FIELDS
from tokenspool.schemas.settings import EngineSettings, variable
from tokenspool.schemas.submission import SubmitOptions, take_options

PathLike = str | os.PathLike[str]
_Results = Generator[dict[str, Any], None, None]


class Run(Iterator[dict[str, Any]]):
    """A run's results. It starts when the first is asked for, and stops if closed or dropped."""

    def __init__(self, results: _Results) -> None:
        self._results = results
        weakref.finalize(self, _abandon, results)  # At exit too, while threads can still run.

    def __next__(self) -> dict[str, Any]:
        return next(self._results)

    def close(self) -> None:
        """Stop, as Ctrl-C stops the command. The same call resumes."""
        self._results.close()

    def __repr__(self) -> str:
        return "<tokenspool.run: iterate over it, or call list() on it, to run the rows>"


def run(
    rows: Any,
    output: PathLike | None = None,
    *,
    model: PathLike | None = None,
    redis: str | None = None,
    template: str | None = None,
    template_file: PathLike | None = None,
    image_column: str | None = None,
    parse_json: bool = False,
    prefix: str = "",
    chat: bool = False,
    system: str | None = None,
    n: int | None = None,
    retry_failed: bool = False,
    window: int = DEFAULT_WINDOW,
    encoding: str | None = None,
    delimiter: str | None = None,
    no_quotes: bool = False,
    progress: bool = True,
    **fields: Any,
) -> Run:
    """Run `rows` as `tokenspool run` does, and yield each row's result as a dict, in order.

    `rows` is a path, an iterable of dicts, a pandas or Polars DataFrame, or an Arrow table. With
    `output`, the results are also written there, and the same call resumes. The other arguments
    are the command's flags. `fields` are job fields, as the rows' defaults, submit options, and
    the settings of a private worker. A row that fails is yielded with its `error`.
    """
    if window < 1:
        raise SetupError(f"window is at least 1, not {window}")
    if n is not None and not 1 <= n <= MAX_SAMPLES:
        raise SetupError(f"n is from 1 to {MAX_SAMPLES:,}, not {n}")
    submit_options, defaults, settings = _split(fields)
    filler = template_from(
        template, _path(template_file) if template_file else None, bool(image_column)
    )
    model = os.fspath(model) if model else os.environ.get(variable("model")) or None
    file = _path(rows) if isinstance(rows, str | os.PathLike) else None
    images = ImageColumn(image_column, file) if image_column else None
    builder = JobBuilder(model, defaults, submit_options, filler, chat, system, n, images)
    redis = redis or os.environ.get(variable("redis")) or None
    path = None if output is None else _path(output)
    options = Options(path, redis, settings, window, retry_failed, parse_json, prefix)
    if file:
        opening = open_source(file, Spelling(encoding, delimiter, not no_quotes))
    else:
        opening = open_objects(rows)
    return Run(_results(opening, builder, options, _style() if progress else "none"))


def _results(
    opening: AbstractContextManager[Input], builder: JobBuilder, options: Options, style: Style
) -> _Results:
    with tempfile.TemporaryFile() as file:
        results = ResultQueue(file)
        with opening as source:
            options.check(source, builder)
            progress = Progress(source.name, builder.survey(source), style)
            with running(source, builder, options, progress, [results]) as work:
                if work:
                    with in_background(work, results):
                        # The last waits until the output is complete, since a caller that knows
                        # the count, as `zip` does, never asks for more.
                        yield from results.while_running(most=progress.total - 1)
        if style != "none":
            tell(progress.summary())
        yield from results.rest()


def _split(fields: dict[str, Any]) -> tuple[SubmitOptions, dict[str, Any], EngineSettings]:
    """The submit options, the rows' defaults, and a private worker's settings."""
    settings = {name: fields.pop(name) for name in EngineSettings.model_fields if name in fields}
    if prompts := fields.keys() & {*PROMPT_FIELDS, *INPUT_FIELDS}:
        raise SetupError(f'"{min(prompts)}" comes from the rows; to build it, give template=')
    if inspect.isclass(schema := fields.get("json_schema")) and issubclass(schema, BaseModel):
        fields["json_schema"] = schema_of(schema)
    try:
        options = take_options(fields)
        if unknown := {name: True for name in fields if name not in FIELDS}:
            parse_job(unknown)  # For its "did you mean".
    except InvalidJob as error:
        raise SetupError(error) from None
    defaults = {name: value for name, value in fields.items() if value is not None}
    return options, defaults, EngineSettings.read(settings)


def _path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _style() -> Style:
    if "ipykernel" in sys.modules:
        return "notebook"
    return "terminal" if sys.stderr.isatty() else "lines"


def _abandon(results: _Results) -> None:
    if inspect.getgeneratorstate(results) == inspect.GEN_CREATED:
        message = "tokenspool.run ran nothing, since nothing iterated over it; call list() on it"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    elif threading.current_thread().name == THREAD_NAME:
        # The garbage collector may run on the very thread whose end `close` waits for.
        threading.Thread(target=results.close).start()
    elif not results.gi_running:  # type: ignore[attr-defined]
        results.close()
