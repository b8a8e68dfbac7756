"""A job that uses a new field is kept from the workers of a release that would refuse it."""

import json

import msgpack
import pytest

from support import standin
from support.plain import fcall, result, submit
from support.stack import ROOT
from tokenspool import Job
from tokenspool.schemas import ledger
from tokenspool.worker.delivery.connection import ask

RELEASED = json.loads((ROOT / "tests/stored/a77fd54/job.json").read_text())["properties"]
RELEASED_LANES = [f"tokenspool:queue:m{end}" for end in ("", "\x06\x163", "\x06\x166", "\x06\x169")]
NEW = {"add_special_tokens": False, "seed": 1, "max_tokens": 2}


@pytest.fixture
def redis(server):
    ledger.load(server.redis)
    return server.redis


def released_worker_takes(redis):
    """Empties the queue with the calls of release a77fd54. Returns the ids that it was given."""
    taken = []
    while popped := redis.lmpop(4, *RELEASED_LANES, direction="RIGHT"):
        id = json.loads(popped[1][0])["headers"]["id"]
        request = {"model": "m", "weights": "w", "slots": 9, "jobs": [(id, "old", "1")]}
        reply = redis.fcall("tokenspool_worker_claim", 0, msgpack.packb(request))
        if msgpack.unpackb(reply, raw=True)[0][0]:
            taken.append(id)
    return taken


def test_a_released_worker_is_given_exactly_the_jobs_whose_fields_it_knows(redis):
    """If this fails for a field that you added, list the field in ledger.lua."""
    fields = Job.model_json_schema()["properties"]
    for name in fields:
        submit(redis, "m", {name: False}, id=name)
    for extra in fields["include"]["items"]["enum"]:
        submit(redis, "m", {"include": [extra]}, id=f"include {extra}")
    extras = (f"include {extra}" for extra in RELEASED["include"]["items"]["enum"])
    assert set(released_worker_takes(redis)) == {*RELEASED, *extras}


def test_a_job_that_only_mentions_a_new_field_or_is_no_job_goes_to_any_worker(redis):
    jobs = [
        {"prompt": "add_special_tokens"},
        {"chat_template_kwargs": {"add_special_tokens": False}},
        {"add_special_tokens": None},
        {"add_special_tokens_": False},
        msgpack.packb("add_special_tokens"),
        b"\xc1add_special_tokens",
        b"\x91" * 100_000 + msgpack.packb("add_special_tokens"),
    ]
    ids = [submit(redis, "m", job) for job in jobs]
    assert released_worker_takes(redis) == ids


def test_held_jobs_keep_their_turn_for_a_worker_that_knows_their_fields(
    server, redis, start_worker
):
    submit(redis, "m", NEW, "NOTIFY", "n", id="started")
    ask(redis, "claim", model="m", weights="w", slots=1, jobs=[("started", "new", "1")])
    ask(redis, "hand_back", jobs=[("started", "new", False)])
    for id in ("low-1", "normal-1", "normal-2", "normal-cancelled", "high-1"):
        submit(redis, "m", NEW, "NOTIFY", "n", "PRIORITY", id.partition("-")[0], id=id)
    plain = submit(redis, "m", {})
    assert released_worker_takes(redis) == [plain]
    assert fcall(redis, "cancel", "normal-cancelled") == "queued"
    model = server.overview()["m"]
    assert (model.resuming, model.queued) == (1, {"high": 1, "normal": 2, "low": 1})

    submit(redis, "m", {"max_tokens": 1}, "NOTIFY", "n", id="normal-3")
    start_worker(max_jobs=1)
    assert result(redis, "low-1")["text"] == standin.text(1, 2)
    ended = [fields[b"id"].decode() for _, fields in redis.xrange("tokenspool:done:n")]
    assert ended[1:] == ["high-1", "started", "normal-1", "normal-2", "normal-3", "low-1"]
