"""Batches through the official `openai` client, for tests and benchmarks."""

import json

from support.gateway import strict_json
from support.stack import wait_until

ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, url="/v1/completions", model="standin", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url}
    return request | {"body": {"model": model, **body}}


def jsonl(lines):
    """A line that is bytes goes in as it is."""
    return b"".join((x if type(x) is bytes else json.dumps(x).encode()) + b"\n" for x in lines)


def upload(gateway, content, **options):
    return gateway.openai.files.create(file=("batch.jsonl", content), purpose="batch", **options)


def create(gateway, content, endpoint="/v1/completions", completion_window="24h", **options):
    return gateway.openai.batches.create(
        input_file_id=upload(gateway, content).id,
        endpoint=endpoint,
        completion_window=completion_window,
        **options,
    )


def wait_for(gateway, batch, condition=lambda batch: batch.status in ENDED, **waiting):
    def look():
        return condition(now := gateway.openai.batches.retrieve(batch.id)) and now

    return wait_until(look, **waiting)


def answers(gateway, batch):
    """The lines of the output file, and those of the error file."""
    return [
        [*map(strict_json, gateway.openai.files.content(id).content.splitlines())] if id else []
        for id in (batch.output_file_id, batch.error_file_id)
    ]


def text_of(answer):
    return answer["response"]["body"]["choices"][0]["text"]
