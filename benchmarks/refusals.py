"""What it costs to refuse a large job that is wrong in every item.

python -m benchmarks.refusals

A job is decoded as a worker does it, in a process of its own, and sent to a real gateway. Each is
as long as 8 MiB allows, and also just short of the limits on items.
"""

import gc
import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import msgpack

from support.gateway import Gateway
from support.stack import RedisServer
from tokenspool.schemas.codec import MAX_CONTAINERS, MAX_ITEMS, MAX_KEYS, decode_job
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import MAX_JOB_BYTES

WRONG = [
    ("prompt_token_ids", -1),
    ("prompt_token_ids", "ab"),
    ("prompt_token_ids", 0.5),
    ("messages", {}),
    ("messages", {"a": 1}),
    ("messages", 1),
    ("tools", {}),
    ("stop", ""),
    ("include", "ab"),
    ("candidates", [-1]),
    ("logit_bias", None),
]


def job_of(field, item, count):
    many = dict.fromkeys(map(str, range(count)), 101) if item is None else [item] * count
    return (
        {field: many} if field in ("prompt_token_ids", "messages") else {"prompt": "a", field: many}
    )


def encodings(field, item, encode):
    each = len(encode(job_of(field, item, 200_000))) / 200_000
    fitting = int(0.9 * MAX_JOB_BYTES / each) if item is None else int(0.99 * MAX_JOB_BYTES / each)
    allowed = (
        MAX_CONTAINERS if isinstance(item, dict | list) else MAX_KEYS if item is None else MAX_ITEMS
    )
    return [encode(job_of(field, item, count)) for count in (fitting, min(fitting, allowed - 100))]


def cost_to(pid, act):
    """Seconds of CPU, and the MB by which the process's memory rose."""

    def kilobytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    def seconds():
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # It resets the peak.
    resident, began = kilobytes("VmRSS"), seconds()
    act()
    time.sleep(0.02)
    return seconds() - began, (kilobytes("VmHWM") - resident) / 1000


def at_a_worker(payload):
    def decode():
        try:
            decode_job(payload)
        except InvalidJob:
            return
        raise AssertionError("the job was accepted")

    gc.freeze()  # As a worker does, once it has loaded.
    return cost_to("self", decode)


def at_a_gateway(server, route, body):
    def post():
        assert gateway.http.post(route, content=body).status_code in (400, 413)

    with Gateway(server.folder, redis=server.url, expect_model="m") as gateway:
        return cost_to(gateway.process.pid, post)


def as_request(job):
    return json.dumps({"model": "m", **job}, separators=(",", ":")).encode()


def as_chat(job):
    return as_request({"messages": [{"role": "user", "content": "a"}]} | job | {"prompt": None})


def main():
    print("| Every item of | Is | Size | Worker | `/jobs` | `/v1` |\n|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(folder) as server,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for field, item in WRONG:
            v1 = "/v1/chat/completions", as_chat
            if field == "prompt_token_ids":
                v1 = "/v1/completions", lambda job: as_request({"prompt": job["prompt_token_ids"]})
            costs = [pool.map(at_a_worker, encodings(field, item, msgpack.packb), 1)]
            for route, encode in ("/jobs", as_request), v1:
                bodies = encodings(field, item, encode)
                costs.append([at_a_gateway(server, route, body) for body in bodies])
            wrong = json.dumps(101 if item is None else item)
            for size, *row in zip(("8 MiB", "The most items"), *costs, strict=True):
                cells = " | ".join("{:.2f} s, {:.0f} MB".format(*each) for each in row)
                print(f"| `{field}` | `{wrong}` | {size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
