"""A run from its start to its end, the same for the command and for `tokenspool.run`."""

import itertools
import math
import sqlite3
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tokenspool.producer.client.sync_client import Client
from tokenspool.producer.client.wire.link import Link
from tokenspool.producer.local.choice import redis_for, required, workers_of
from tokenspool.producer.run.file_run import FileRun
from tokenspool.producer.run.job_builder import JobBuilder
from tokenspool.producer.run.journal import Journal
from tokenspool.producer.run.progress import Progress
from tokenspool.producer.run.readers.record import Input
from tokenspool.producer.run.writers.output import Sink, check_resumable, is_table, open_output
from tokenspool.producer.run.writers.table_file import Layout
from tokenspool.schemas.chunk import ModelInfo
from tokenspool.schemas.errors import JobFailed, SetupError, TokenspoolError
from tokenspool.schemas.job import parse_job
from tokenspool.schemas.settings import EngineSettings

MAX_SAMPLES = 10_000

Work = Coroutine[None, None, None]


@dataclass(frozen=True, slots=True)
class Options:
    """Where the rows run, and where their results go."""

    output: Path | None
    redis: str | None
    settings: EngineSettings
    window: int
    retry_failed: bool
    parse_json: bool
    prefix: str

    @property
    def parses(self) -> bool:
        return self.parse_json or is_table(self.output)

    def check(self, source: Input, builder: JobBuilder) -> None:
        if self.output and source.holds(self.output):
            cause = "-o names the input file, or one in the input's folder"
            raise SetupError(f"{cause}: {self.output}; choose another")
        if self.prefix and not is_table(self.output):
            raise SetupError("--prefix names a table's columns; give -o a .parquet or .csv file")
        if self.parses and builder.is_openai(source):
            raise SetupError(
                f"{source.name} is an OpenAI Batch file, which is answered in that format only: "
                "as JSON Lines, without --parse-json"
            )


@contextmanager
def running(
    source: Input,
    builder: JobBuilder,
    options: Options,
    progress: Progress,
    readers: Sequence[Sink],
) -> Iterator[Work | None]:
    """Gives the coroutine that runs the rows, or None if all have their answers already.

    The caller runs it to its end, and the results are completed as the block ends. `readers` get
    the results too, besides `options.output`.
    """
    prompting = {"template": builder.template.text if builder.template else None}
    prompting["system"] = builder.system
    layout = Layout(
        source,
        builder.check_columns,
        options.prefix,
        builder.n is not None,
        prompting,
        builder.kind,
    )
    if table := is_table(options.output):
        builder = replace(builder, keeps_meta=bool(readers))
    is_typed = table and str(options.output).lower().endswith(".parquet")
    with _writable(options.output), open_output(options.output, layout, readers) as results:
        builder = replace(builder, format=results.journal.format)
        check_resumable(results.journal, builder.model, source.name, builder.rows(source))
        file_run = FileRun(
            results,
            progress,
            options.window,
            options.retry_failed,
            options.parses,
            layout if is_typed else None,
        )
        rows = builder.rows(source)
        pending = file_run.sift(layout.expecting(rows) if table else rows)
        if first := next(filter(None, pending), None):
            model, redis = required(first.row.model), options.redis
            with redis_for(redis, model, options.settings) as url, progress.live():
                # A batch outlasts a laptop's sleep, but a private Redis never comes back.
                link = Link(url, outage_timeout=math.inf if redis else 0)
                _check_adapters(file_run, results.journal, url)
                results.begin(source.name)
                yield file_run.run(
                    itertools.chain([first], pending), link, None if redis else model
                )
        else:
            if builder.model in results.journal.models:
                _check_model(file_run, results.journal, required(builder.model), options)
            yield None
        if layout.parsed is None and (schema := builder.defaults.get("json_schema")) is not None:
            layout.expect(schema)  # No row could run, and the table has its column all the same.
        results.finish()


def _check_model(file_run: FileRun, journal: Journal, model: str, options: Options) -> None:
    """Every row has its answer, but the name may now stand for other weights or another dtype."""
    with redis_for(options.redis, model, options.settings) as url:
        for worker in workers_of(url, model):
            file_run.keep_to(
                ModelInfo(name=model, fingerprint=worker.fingerprint, dtype=worker.dtype)
            )
        _check_adapters(file_run, journal, url)


def _check_adapters(file_run: FileRun, journal: Journal, url: str) -> None:
    """One that has answered may have been trained since. A job that only tokenizes tells."""
    if not journal.adapters:
        return
    with Client(url) as client:
        served = {name for name, each in client.overview().items() if each.workers}
        asked = {"prompt": "a", "max_tokens": 0, "include": ["model"]}
        for model, name in [each for each in journal.adapters if each[0] in served]:
            probe = client.submit(
                parse_job(asked | {"adapter": name}), model=model, priority="high"
            )
            try:
                with suppress(JobFailed):  # Then so will any row that needs it.
                    if found := probe.result().model:
                        file_run.keep_to(found)
            finally:
                probe.release()


@contextmanager
def _writable(output: Path | None) -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, TokenspoolError):  # Some are OSErrors, but not of the disk.
        raise
    except sqlite3.OperationalError as error:
        message = f"cannot write the index in the temporary folder (TMPDIR): {error}"
        raise SetupError(message) from None
    except OSError as error:
        message = f"cannot write {output or 'the results'}: {error.strerror or error}"
        if output and not error.filename:  # Opening a file names it in the error; writing does not.
            message += "; mend that, and the same command resumes"
        raise SetupError(message) from None
