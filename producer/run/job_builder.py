"""How the command line turns an input file's records into rows."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from tokenspool.producer.client.affinity import with_affinity
from tokenspool.producer.client.samples import samples
from tokenspool.producer.run.fields import as_chat, parse_field
from tokenspool.producer.run.image_cells import ImageColumn, check_copies, with_images
from tokenspool.producer.run.readers.cells import decoded, unpadded
from tokenspool.producer.run.readers.record import Cells, Input, Record, column_key
from tokenspool.producer.run.rows import NativeRow, OpenAIRow, Row, failure, payload
from tokenspool.producer.run.template import Template
from tokenspool.producer.terminal import json_line
from tokenspool.schemas.errors import InvalidJob, SetupError
from tokenspool.schemas.faults import invalid
from tokenspool.schemas.formats import FIRST_FORMAT, FORMAT
from tokenspool.schemas.job import PROMPT_FIELDS, Job, over_defaults
from tokenspool.schemas.pooling import INPUT_FIELDS, KINDS, parse_any_job
from tokenspool.schemas.submission import SubmitOptions


@dataclass(frozen=True, slots=True)
class JobBuilder:
    model: str | None
    defaults: Mapping[str, Any]
    options: SubmitOptions
    template: Template | None = None
    chat: bool = False
    system: str | None = None
    n: int | None = None
    images: ImageColumn | None = None
    keeps_meta: bool = True  # A table has the input's own columns in its place.
    format: int = FORMAT

    def __post_init__(self) -> None:
        if self.kind != "generate":
            self._check_pooling()
            return
        for name in self.defaults.keys() - {*Job.model_fields, "kind"}:
            raise SetupError(f"--{name.replace('_', '-')} is for --kind embed")
        try:
            Job.model_validate(self._shaped({"prompt": "text"}))
        except ValidationError as error:
            # A fault between fields may be mended by a row's own, unless it can have none.
            if self.template or error.errors()[0]["loc"]:
                raise SetupError(invalid(error)) from None

    @property
    def kind(self) -> str:
        """Of the rows that name none."""
        return str(self.defaults.get("kind", "generate"))

    def _check_pooling(self) -> None:
        texts = {"query": "", "documents": [""]} if self.kind == "rerank" else {"input": ""}
        try:
            parse_any_job({**self.defaults, **texts})
        except InvalidJob as error:
            raise SetupError(error) from None
        self._refuse_chat_flags(f"--kind {self.kind}")
        if self.template and self.kind == "rerank":
            raise SetupError(
                '--kind rerank takes the columns "query" and "documents", not a template'
            )

    def _refuse_chat_flags(self, what: str) -> None:
        if self.images:
            raise SetupError(f"--image-column does not apply to {what}")
        if self.chat or self.system is not None or self.n:
            raise SetupError(f"--chat, --system and --n do not apply to {what}")

    def survey(self, source: Input) -> int:
        """Count the rows, and refuse a file of which none could run for one and the same cause."""
        count, fault, fits = 0, None, False
        for record in source.records(self.check_columns):
            count += 1
            if (self.template or self.images) and isinstance(record.value, dict) and not fits:
                try:
                    if self.images and (missing := self.images.check(record.value)):
                        raise InvalidJob(missing)
                    fits = not self.template or self.template.fits(record.value)
                except InvalidJob as error:
                    fault = fault or str(error)
        if fault and not fits:
            raise SetupError(f"{source.name}: {fault}")
        return count

    def rows(self, source: Input) -> Iterator[Row]:
        openai = self.is_openai(source)
        if openai:
            self._refuse_chat_flags("an OpenAI Batch file")
        for number, record in enumerate(source.records(self.check_columns), 1):
            row: Row
            if self._is_openai(record.value) or (openai and not isinstance(record.value, dict)):
                row = OpenAIRow(place=record.place, value=record.value)
            else:
                row = NativeRow(place=record.place, label=number, sampled=self.n is not None)
                row.generates = self.kind == "generate"
            try:
                self._fill(row, record, source.cells)
            except InvalidJob as error:
                row.jobs, row.refusal = [], failure(error.code, str(error))
                row.refused_field = error.field
            yield row

    def is_openai(self, source: Input) -> bool:
        """Whether this is an OpenAI Batch file, by its first object."""
        with closing(source.records(self.check_columns)) as records:
            objects = (record.value for record in records if isinstance(record.value, dict))
            return self._is_openai(next(objects, None))

    def _is_openai(self, value: object) -> bool:
        if self.template or not isinstance(value, dict) or not {"custom_id", "body"} & set(value):
            return False  # Without importing the translation.
        from tokenspool.producer.openai.batch_lines import is_batch_line

        return is_batch_line(value)

    def _fill(self, row: Row, record: Record, cells: Cells) -> None:
        if not isinstance(record.value, dict):
            raise InvalidJob(record.fault or f"a row is a JSON object, not {record.value!r:.60}")
        if isinstance(row, OpenAIRow):
            from tokenspool.producer.openai.batch_lines import read_batch_line

            row.request = read_batch_line(
                record.value, self.model, self.defaults, self.options, self.format
            )
            row.model, row.jobs = row.request.model, list(row.request.jobs)
            row.options = with_affinity(row.request.options, row.jobs[0])
        else:
            fields = self._shaped(self._own_fields(row, record.value, cells))
            if self.images:
                fields = with_images(fields, self.images.read(record.value))
            job = parse_any_job(fields)
            row.model, row.generates = self.model, isinstance(job, Job)
            if getattr(job, "inputs", None):
                raise InvalidJob.about(
                    "inputs", 'is not for a row; give each text a row as "input"'
                )
            if self.n and not isinstance(job, Job):
                raise InvalidJob(f"--n does not apply to a job of the kind {job.kind}")
            if self.n and isinstance(job, Job):
                check_copies(job, self.n)
            row.jobs = [*samples(job, self.n or 1)] if isinstance(job, Job) else [job]
            row.options = with_affinity({"priority": "low", **self.options}, job)
        row.payloads = [payload(job, self.format) for job in row.jobs]

    def _own_fields(self, row: NativeRow, value: dict[str, Any], cells: Cells) -> dict[str, Any]:
        """Take the row's label and meta, and return its job fields."""
        if self.images and (column := self.images.among(value)):
            # A path is worth keeping in the row's meta, and a template may quote it.
            is_path = isinstance(value[column], str) and not value[column].startswith("data:")
            if not (self.template and is_path):
                value = {name: cell for name, cell in value.items() if name != column}
        if self.template:
            labels = (cell for name, cell in value.items() if column_key(name) == "id")
            row.label = next((label for label in labels if label not in (None, "")), row.label)
            row.meta = json_line(value) if self.keeps_meta else b""
            if self.template.is_blank(value) and not self.images:
                raise InvalidJob("all the columns that the template names are empty")
            return {"input" if self.kind == "embed" else "prompt": self.template.fill(value)}
        if cells == "text":
            value = {column_key(name): cell or None for name, cell in value.items()}
        fields = {name: item for name, item in value.items() if item is not None}
        row.label = fields.pop("id", row.label)
        if (meta := fields.pop("meta", None)) is not None and self.keeps_meta:
            row.meta = json_line(meta)
        if cells == "text":
            return {name: parse_field(name, cell) for name, cell in fields.items()}
        if cells == "arrow" and self.format != FIRST_FORMAT:
            fields = unpadded(fields)
        if cells != "json":
            return {name: decoded(name, cell) for name, cell in fields.items()}
        return fields

    def _shaped(self, own: dict[str, Any]) -> dict[str, Any]:
        fields = over_defaults(own, self.defaults)
        is_chat = self.chat or self.system is not None or self.images
        return as_chat(fields, self.system) if is_chat else fields

    def check_columns(self, columns: Collection[str]) -> str | None:
        if self.images and (missing := self.images.check(columns)):
            return missing
        if self.template:
            return self.template.check(columns)
        if self.images:
            columns = [each for each in columns if each != self.images.among(columns)]
        keys = {column_key(column) for column in columns if column}
        kinds = KINDS.values() if "kind" in keys else [KINDS[self.kind]]
        known = {"id", "meta", "kind", *(name for kind in kinds for name in kind.model_fields)}
        if keys & {*PROMPT_FIELDS, *INPUT_FIELDS} and keys <= known:
            return None
        listed = ", ".join(f"{column!r:.60}" for column in columns if column)
        if self.kind == "generate" and keys & {"documents"}:
            return f"the columns ({listed}) are not a prompt; to rerank them, give --kind rerank"
        if self.kind == "rerank":
            return f'the columns ({listed}) are not "query", "documents" and other job fields'
        a_text, text = ("an input", "input") if self.kind == "embed" else ("a prompt", "prompt")
        return (
            f"the columns ({listed}) are not {a_text} and other job fields; "
            f'build the {text} from them with --template "... {{column}} ..."'
        )
