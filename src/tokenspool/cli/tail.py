"""`tokenspool tail`."""

import math
import sys
from typing import Annotated

import typer

from tokenspool.cli.options import ServerOption
from tokenspool.producer.client.async_client import DEFAULT_URL
from tokenspool.producer.client.sync_client import Client, Handle
from tokenspool.producer.terminal import harmless, json_line, tell

IdArgument = Annotated[str, typer.Argument(help="A job's id.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print each chunk as a line of JSON.")]


def tail(
    id: IdArgument,
    after: Annotated[int, typer.Option(min=0, max=2**62, help="Skip this many chunks.")] = 0,
    as_json: JsonOption = False,
    redis: ServerOption = DEFAULT_URL,
) -> None:
    """Follow a job's text to its end. Leaving does not cancel the job."""
    with Client(redis, patience=math.inf) as client:
        raise typer.Exit(follow(client.job(id), after, as_json))


def follow(handle: Handle, after: int, as_json: bool) -> int:
    """Print a job's chunks as they come, and return the exit status."""
    output, terminal = sys.stdout.buffer, sys.stdout.isatty()
    chunk, line_is_open = None, False
    try:
        for chunk in handle.stream(after):
            if as_json or chunk.embedding or chunk.embeddings or chunk.scores:
                output.write(json_line({"seq": chunk.seq, **chunk.model_dump(mode="json")}))
            elif text := (chunk.prompt or "") + chunk.text:
                output.write((harmless(text) if terminal else text).encode())
                line_is_open = not text.endswith("\n")
            output.flush()
    finally:
        if line_is_open:
            print(flush=True)
    if chunk and chunk.error:
        tell(f"the job failed: {chunk.error.code}: {chunk.error.message}")
    elif chunk and chunk.finish_reason == "cancelled":
        tell("the job was cancelled")
    else:
        return 0
    return 1
