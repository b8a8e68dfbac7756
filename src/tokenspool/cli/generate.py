"""`tokenspool generate`."""

import contextlib
import sys
from typing import Annotated, Any

import typer

from tokenspool.cli.flags import settings_flags
from tokenspool.cli.job_flags import job_flags
from tokenspool.cli.options import ChatOption, ModelOption, RedisOption, SystemOption
from tokenspool.cli.tail import JsonOption, follow
from tokenspool.producer.client.async_client import new_id
from tokenspool.producer.client.sync_client import Client
from tokenspool.producer.local.choice import redis_for, required
from tokenspool.producer.run.fields import as_chat
from tokenspool.producer.run.image_cells import ImageColumn, with_images
from tokenspool.producer.run.judging import judged
from tokenspool.producer.run.rows import output_of
from tokenspool.producer.terminal import no_worker, tell
from tokenspool.schemas.errors import RedisUnreachable
from tokenspool.schemas.job import parse_job
from tokenspool.schemas.settings import EngineSettings

# Plain text has no place for what these ask for.
_DATA_FIELDS = {
    "candidates",
    "include",
    "logprobs",
    "prompt_logprobs",
    "prompt_top_logprobs",
    "top_logprobs",
}


@settings_flags("settings", EngineSettings)
@job_flags()
def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue; - for standard input.")],
    model: ModelOption = None,
    redis: RedisOption = None,
    chat: ChatOption = False,
    system: SystemOption = None,
    image: Annotated[
        list[str] | None, typer.Option(help="An image file to show. Repeatable.")
    ] = None,
    as_json: JsonOption = False,
    *,
    fields: dict[str, Any],
    settings: EngineSettings,
) -> None:
    """Stream one job to the terminal. Asking for more than text, as --logprobs does, gives JSON."""
    fields = {**fields, "prompt": sys.stdin.read() if prompt == "-" else prompt}
    if chat or system is not None or image:
        fields = as_chat(fields, system)
    if image:
        fields = with_images(fields, ImageColumn("--image").read({"--image": image}))
    job = parse_job(fields)
    as_json = as_json or any(getattr(job, name) for name in _DATA_FIELDS)
    model = required(model)
    with (
        redis_for(redis, model, settings) as url,
        Client(url, model, patience=60 if redis else 0) as client,
    ):
        served = {name for name, each in client.overview().items() if each.workers}
        if model not in served:
            tell(no_worker(model, served))
        id = new_id()  # Ctrl-C may come before Redis has answered the submit.
        try:
            status = follow(handle := client.submit(job, id=id), 0, as_json)
            if not status and (
                error := judged(job, output_of(job, handle.result()), False).get("error")
            ):
                tell(f"the job failed: {error['code']}: {error['message']}")
                status = 1
        finally:
            client.close()  # Waits for such a submit, so that the cancel cannot overtake it.
            with contextlib.suppress(RedisUnreachable), Client(url, patience=0) as hasty:
                hasty.job(id).cancel()
                hasty.job(id).release()
    raise typer.Exit(status)
