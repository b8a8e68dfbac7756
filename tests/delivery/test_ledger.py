"""The ledger alone. The tests play the workers, and move deadlines rather than wait for them."""

import re
import struct

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from redis import ResponseError

from support.plain import fcall, follow, published, submit
from support.stack import RedisServer, wait_until
from tokenspool.schemas import ledger
from tokenspool.schemas.errors import InvalidJob, JobConflict, QueueFull, RedisFull
from tokenspool.schemas.job import MAX_JOB_BYTES
from tokenspool.schemas.ledger.address import redact
from tokenspool.worker.delivery.connection import ask

LANES = [f"tokenspool:queue:m{suffix}" for suffix in ("", "\x06\x163", "\x06\x166", "\x06\x169")]
LAST = {"finish_reason": "length"}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("ledger")) as server:
        yield server


@pytest.fixture
def redis(shared_server):
    shared_server.redis.config_set("maxmemory", 0)
    shared_server.redis.flushall()
    shared_server.redis.function_flush()
    ledger.load(shared_server.redis)
    return shared_server.redis


def pop(redis):
    """The id in the message that Celery would take next."""
    popped = redis.lmpop(len(LANES), *LANES, direction="RIGHT")
    return popped and re.search(rb'"id":"(.*?)"', popped[1][0])[1].decode()


def claim(redis, id, owner, weights="w", seed="1"):
    jobs = [(id, owner, seed)]
    return ask(redis, "claim", model="m", weights=weights, slots=1, jobs=jobs)[0][0]


def entry(id, owner, seq, chunk, tokens=()):
    packed = struct.pack(f"<{len(tokens)}I", *tokens)
    ending = "finish_reason" in chunk and (chunk["finish_reason"], len(tokens))
    return id, owner, seq, msgpack.packb(chunk), packed, ending, 0, 0


def publish(redis, *arguments):
    return not ask(redis, "publish", chunks=[entry(*arguments)])


def renew(redis, jobs=(), weights="w", retention=60_000, max_queued=100):
    worker = {"name": weights, "model": "m", "weights": weights, "slots": 1}
    return ask(redis, "renew", worker=worker, retention=retention, max_queued=max_queued, jobs=jobs)


def reap(redis):
    ask(redis, "reap", model="m", owners_too=True)


def lapse(redis, id):
    assert redis.zadd("tokenspool:leases:m", {id: 0}, xx=True, ch=True)


def running(redis, owner="a"):
    id = submit(redis, "m", {})
    assert pop(redis) == id
    assert claim(redis, id, owner)
    return id


def test_the_same_submit_sent_twice_is_one_job_even_after_it_has_ended(redis):
    submit(redis, "m", b"job", id="x")
    assert fcall(redis, "submit", "m", "x", b"job") == "exists"
    assert [pop(redis), pop(redis)] == ["x", None]
    claim(redis, "x", "a")
    publish(redis, "x", "a", 1, LAST)
    assert fcall(redis, "submit", "m", "x", b"job") == "exists"
    assert (pop(redis), published(redis, "x")) == (None, [LAST])


@pytest.mark.parametrize(("model", "payload"), [("m", b"other"), ("other", b"job")])
def test_another_job_under_a_taken_id_is_a_conflict(redis, model, payload):
    submit(redis, "m", b"job", id="x")
    with pytest.raises(ResponseError, match=r"^CONFLICT"):
        fcall(redis, "submit", model, "x", payload)
    assert isinstance(*ledger.execute(redis, [ledger.submit(model, "x", payload)]), JobConflict)


@pytest.mark.parametrize(
    "arguments",
    [
        ("m", "x"),
        ("", "x", "job"),
        ("m", "", "job"),
        ("m", "x" * 1025, "job"),
        ("m\x06\x163", "x", "job"),
        ("m", "x", "job", "PRIORITY"),
        ("m", "x", "job", "PRIORITY", "takeover"),
        ("m", "x", "job", "PRIORITY", "high@2"),
        ("m", "x", "job", "NOTIFY", ""),
        ("m", "x", "job", "GROUP", ""),
        ("m", "x", "job", "AFFINITY", "x" * 1025),
        ("m", "x", "job", "COLOUR", "red"),
        ("m", "x", "job", "TRACE", "00-abc-def-01"),
        ("m", "x", "job", "FORMAT", "3"),
        *(
            ("m", "x", "job", option, bad)
            for option in ("EXPIRES", "INTERVAL")
            for bad in ("0", "-1", "soon", "nan", "inf")
        ),
    ],
)
def test_bad_arguments_are_invalid_and_write_nothing(redis, arguments):
    with pytest.raises(ResponseError, match=r"^INVALID"):
        fcall(redis, "submit", *arguments)
    assert redis.keys() == []


def test_an_id_is_accepted_exactly_if_python_reads_it_as_utf8(redis):
    edges = st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5")
    parts = edges.map(lambda byte: bytes([byte])) | st.sampled_from(
        "\x80\u07ff\u0800\ud7ff\ue000\U00010000\U0010ffff"
    ).map(str.encode)

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(st.lists(parts, min_size=1, max_size=5).map(b"".join))
    def check(id):
        [reply] = ledger.execute(redis, [ledger.call("submit", "m", id, "job")])
        assert isinstance(reply, InvalidJob) == (id.decode(errors="ignore").encode() != id)

    check()


def test_the_size_limit_is_the_one_that_python_checks(redis):
    submit(redis, "m", bytes(MAX_JOB_BYTES))
    with pytest.raises(ResponseError, match=r"^TOOLARGE"):
        submit(redis, "m", bytes(MAX_JOB_BYTES + 1))


def test_a_full_queue_refuses_new_jobs_but_still_knows_its_own(redis):
    renew(redis, max_queued=2)
    calls = [ledger.submit("m", id, b"job") for id in "abca"]
    replies = ledger.execute(redis, calls)
    assert [replies[0], replies[1], replies[3]] == [b"queued", b"queued", b"exists"]
    assert type(replies[2]) is QueueFull
    fcall(redis, "cancel", "a")
    submit(redis, "m", {})


def test_at_maxmemory_only_submit_is_refused(redis):
    id = submit(redis, "m", {})
    redis.config_set("maxmemory", 1)
    assert isinstance(*ledger.execute(redis, [ledger.submit("m", "x", b"job")]), RedisFull)
    replies = [fcall(redis, function, id) for function in ("status", "cancel", "release", "status")]
    assert replies == ["queued", "queued", "done", "unknown"]


def test_priorities_come_in_order_each_with_its_takeovers_first(redis):
    started = running(redis)
    for id in ("low-1", "normal-1", "high-1", "normal-2", "high-2"):
        submit(redis, "m", {}, "priority", id[:-2].upper(), id=id)
    ask(redis, "hand_back", jobs=[(started, "a", False)])
    expected = ["high-1", "high-2", started, "normal-1", "normal-2", "low-1"]
    assert [pop(redis) for _ in expected] == expected


def test_a_declined_job_keeps_its_place_and_its_priority(redis):
    first, second = (submit(redis, "m", {}, "PRIORITY", "low") for _ in range(2))
    assert pop(redis) == first
    ask(redis, "hand_back", jobs=[(first, "", False)])
    normal = submit(redis, "m", {})
    assert [pop(redis) for _ in range(4)] == [normal, first, second, None]


def test_a_claim_stops_after_the_job_that_uses_up_its_bytes(redis):
    ids = [submit(redis, "m", b"x" * 100) for _ in range(5)]
    fcall(redis, "cancel", ids[0])
    jobs = [(id, f"owner of {id}", "1") for id in ids]
    answers, _ = ask(redis, "claim", model="m", weights="w", slots=9, jobs=jobs, bytes=150)
    assert [bool(each) for each in answers] == [False, True, True]
    assert [fcall(redis, "status", id) for id in ids[2:]] == ["running", "queued", "queued"]


def test_a_job_has_one_owner_whose_claim_may_be_repeated(redis):
    id = running(redis, "a")
    assert not claim(redis, id, "b")
    assert claim(redis, id, "a")[b"payload"] == msgpack.packb({})


def test_a_new_owner_gets_the_first_seed_and_the_tokens_and_the_old_one_is_fenced_off(redis):
    id = submit(redis, "m", {})
    claim(redis, id, "a", seed=str(2**53 - 1))
    publish(redis, id, "a", 1, {"text": "x"}, [7, 2**31])
    lapse(redis, id)
    reap(redis)
    assert (fcall(redis, "status", id), pop(redis)) == ("running", id)
    taken = claim(redis, id, "b", seed="2")
    assert (int(taken[b"seed"]), taken[b"seq"]) == (2**53 - 1, 1)
    assert struct.unpack("<2I", taken[b"tokens"]) == (7, 2**31)
    assert not publish(redis, id, "a", 2, {"text": "stale"})
    assert renew(redis, [(id, "a")])[0] == [b"a"]
    ask(redis, "hand_back", jobs=[(id, "a", True)])
    assert publish(redis, id, "b", 2, LAST)
    assert follow(redis, id) == [{"text": "x"}, LAST]


def test_every_lease_holder_gets_the_trace(redis):
    trace = f"00-{'1a' * 16}-{'2b' * 8}-01"
    ledger.execute(redis, [ledger.submit("m", "x", b"job", trace=trace)])
    for owner in "ab":
        answer = claim(redis, "x", owner)
        assert answer[b"trace"].decode() == trace
        ask(redis, "hand_back", jobs=[("x", owner, False)])
    assert b"trace" not in claim(redis, submit(redis, "m", {}), "c")


def test_a_lapsed_lease_can_be_renewed_until_it_is_reaped(redis):
    id = running(redis)
    lapse(redis, id)
    assert renew(redis, [(id, "a")])[0] == []
    reap(redis)
    assert publish(redis, id, "a", 1, LAST)


def test_a_chunk_sent_again_is_appended_once_and_a_gap_hands_the_job_back(redis):
    id = running(redis)
    assert publish(redis, id, "a", 1, {"text": "x"}, [1])
    assert publish(redis, id, "a", 1, {"text": "x"}, [1])
    assert not publish(redis, id, "a", 3, {"text": "z"}, [3])
    assert (published(redis, id), pop(redis)) == ([{"text": "x"}], id)
    assert claim(redis, id, "b")[b"tokens"] == struct.pack("<I", 1)


def test_one_broken_job_does_not_keep_the_others_of_a_call_from_publishing(redis, caplog):
    broken, sound = running(redis, "a"), running(redis, "b")
    redis.set(f"tokenspool:stream:{broken}", "not a stream")
    chunks = [entry(broken, "a", 1, LAST), entry(sound, "b", 1, LAST)]
    assert ask(redis, "publish", chunks=chunks) == [b"a"]
    assert published(redis, sound) == [LAST]
    assert fcall(redis, "status", broken) == "done"
    assert f"publish failed on job {broken!r}: WRONGTYPE" in caplog.text


def test_cancel_racing_the_last_chunk_gives_one_ending_whichever_wins(redis):
    early, late = running(redis, "a"), running(redis, "b")
    publish(redis, early, "a", 1, {"text": "x"}, [1, 2, 3])
    assert fcall(redis, "cancel", early) == "running"
    assert not publish(redis, early, "a", 2, LAST)
    assert published(redis, early)[1:] == [{"finish_reason": "cancelled", "completion_tokens": 3}]
    publish(redis, late, "b", 1, LAST)
    assert fcall(redis, "cancel", late) == "done"
    assert published(redis, late) == [LAST]


def test_a_job_that_was_popped_and_never_claimed_is_queued_again_and_no_other_is(redis):
    cancelled, lost, waiting, last = (submit(redis, "m", {}) for _ in range(4))
    fcall(redis, "cancel", cancelled)
    assert [pop(redis), pop(redis)] == [cancelled, lost]
    reap(redis)
    assert redis.llen(LANES[2]) == 2
    wait_until(lambda: reap(redis) or redis.llen(LANES[2]) > 2, interval=0.2)
    assert [pop(redis) for _ in range(4)] == [lost, waiting, last, None]


@pytest.mark.parametrize("notice", [reap, lambda redis: claim(redis, "x", "a"), None])
def test_a_job_that_has_not_started_in_time_expires(redis, notice):
    submit(redis, "m", {}, "EXPIRES", 0.001, id="x")
    start = redis.time()
    wait_until(lambda: redis.time() > (start[0], start[1] + 3000))
    if notice:
        assert not notice(redis)
    else:
        assert fcall(redis, "status", "x") == "done"
    [chunk] = published(redis, "x")
    assert (chunk["error"]["code"], chunk["completion_tokens"]) == ("expired", 0)


def test_a_job_that_has_started_no_longer_expires(redis):
    id = submit(redis, "m", {}, "EXPIRES", 1000)
    claim(redis, id, "a")
    ask(redis, "hand_back", jobs=[(id, "a", False)])
    redis.hset(f"tokenspool:job:{id}", "deadline", 1)
    assert claim(redis, id, "b")


def test_only_deaths_while_alone_count_against_a_job_and_handing_back_is_free(redis):
    id = submit(redis, "m", {})
    for crashed in [False] * 5 + [True] * 2:
        assert not claim(redis, id, "a")[b"suspect"]
        ask(redis, "hand_back", jobs=[(id, "a", crashed)])
    for alone in (False, False, False, True, True):
        assert claim(redis, id, "a")[b"suspect"]
        if alone:
            ask(redis, "isolate", id=id, owner="a", strike_limit=2)
        lapse(redis, id)
        reap(redis)
    assert published(redis, id)[0]["error"]["code"] == "too_many_attempts"


def test_each_death_halves_a_suspect_s_crowd_and_progress_clears_it(redis):
    def die_together(ids):
        ask(redis, "hand_back", jobs=[(id, "a", True) for id in ids])
        return [claim(redis, id, "a") for id in ids]

    ids = [running(redis) for _ in range(9)]
    assert not any(each[b"suspect"] for each in die_together(ids))
    assert [each[b"crowd"] for each in die_together(ids)] == [4] * 9
    publish(redis, ids[0], "a", 1, {"text": "x"}, range(16))
    publish(redis, ids[1], "a", 1, {"text": "x"}, range(15))
    cleared, *suspects = die_together(ids[:5])
    assert (cleared[b"suspect"], [each[b"crowd"] for each in suspects]) == (False, [2] * 4)
    assert [die_together(ids[1:5])[0][b"crowd"] for _ in range(2)] == [1, 0]


def test_a_finished_one_token_job_takes_under_1500_bytes(redis):
    def finish(count):
        for _ in range(count):
            id = submit(redis, "m", {"prompt": "Is this review positive? " * 20, "max_tokens": 1})
            claim(redis, id, "0123456789ab.1234", weights="0123456789abcdef in bfloat16")
            publish(
                redis, id, "0123456789ab.1234", 1, {"text": " yes", "prompt_tokens": 99, **LAST}
            )
        return redis.info("memory")["used_memory"]

    before = finish(50)
    assert (finish(300) - before) / 300 < 1500


def test_a_worker_of_any_model_ends_the_overdue_jobs_of_all(redis):
    id = submit(redis, "unserved", {}, "EXPIRES", 0.001, "NOTIFY", "n")
    wait_until(lambda: reap(redis) or redis.exists("tokenspool:done:n"), timeout=10)
    assert published(redis, id)[0]["error"]["code"] == "expired"


def test_a_started_job_waits_for_its_own_weights_and_fails_when_no_worker_has_them(redis):
    id = running(redis)
    publish(redis, id, "a", 1, {"text": "x"}, [1])
    ask(redis, "hand_back", jobs=[(id, "a", False)])
    assert not claim(redis, id, "b", weights="other")
    assert renew(redis, weights="other")[1] == []
    assert renew(redis, weights="w")[1] == [id.encode()]
    reap(redis)
    assert fcall(redis, "status", id) == "running"
    ask(redis, "leave", name="w")
    reap(redis)
    assert published(redis, id)[-1]["error"]["code"] == "model_changed"


def test_every_ending_notifies_and_leaves_only_keys_that_expire(redis):
    for id in ("finished", "cancelled", "expired"):
        submit(redis, "m", {}, "NOTIFY", "n", "EXPIRES", 0.001 if id == "expired" else 99, id=id)
    claim(redis, "finished", "a")
    publish(redis, "finished", "a", 1, {"text": "x"}, [1])
    publish(redis, "finished", "a", 2, LAST)
    fcall(redis, "cancel", "cancelled")
    wait_until(lambda: fcall(redis, "status", "expired") == "done")
    ended = [fields[b"id"] for _, fields in redis.xrange("tokenspool:done:n")]
    assert ended == [b"finished", b"cancelled", b"expired"]
    assert [key for key in redis.scan_iter() if redis.ttl(key) == -1] == []
    assert 86_000 < redis.ttl("tokenspool:stream:finished") <= 86_400


def test_a_consumer_group_keeps_its_notify_stream_from_expiring(redis):
    redis.xgroup_create("tokenspool:done:n", "service", mkstream=True)
    fcall(redis, "cancel", submit(redis, "m", {}, "NOTIFY", "n"))
    assert (redis.xlen("tokenspool:done:n"), redis.ttl("tokenspool:done:n")) == (1, -1)


def test_release_deletes_a_job_only_once_it_is_done(redis):
    id = submit(redis, "m", {})
    replies = [
        fcall(redis, function, id) for function in ("release", "cancel", "release", "release")
    ]
    assert replies == ["queued", "queued", "done", "unknown"]
    assert redis.keys() == redis.keys("tokenspool:usage:*")


def test_the_overview_counts_what_waits_and_what_runs(redis, shared_server):
    running(redis, "a")
    ask(redis, "hand_back", jobs=[(running(redis, "b"), "b", False)])
    ids = [submit(redis, "m", {}, "PRIORITY", name) for name in ("high", "low", "low", "low")]
    fcall(redis, "cancel", ids[-1])
    redis.hincrby(f"tokenspool:job:{ids[1]}", "submitted", -3_600_000)
    [model] = shared_server.overview().values()
    assert (model.model, model.running, model.resuming, model.workers) == ("m", 1, 1, [])
    assert model.queued == {"high": 1, "normal": 0, "low": 2}
    assert 3600 <= model.oldest < 3700


@pytest.mark.parametrize("step", [-1, 1])
def test_an_older_library_is_replaced_and_a_newer_one_is_kept(redis, step):
    ours = f"local VERSION = {ledger.VERSION}\n"
    assert ours in ledger.source()
    theirs = ledger.source().replace(ours, f"local VERSION = {ledger.VERSION + step}\n")
    redis.function_load(theirs, replace=True)
    ledger.load(redis)
    assert redis.fcall("tokenspool_version", 0) == ledger.VERSION + max(step, 0)


def load_version_1(redis):
    """It differs from ours in taking no INTERVAL."""
    source = ledger.source().replace(f"local VERSION = {ledger.VERSION}", "local VERSION = 1")
    redis.function_load(source.replace("INTERVAL = seconds_option,", ""), replace=True)
    with pytest.raises(ResponseError, match="the options are"):
        submit(redis, "m", {}, "INTERVAL", 1)


def test_an_older_library_that_comes_back_is_replaced_and_its_jobs_run(redis):
    load_version_1(redis)
    old = submit(redis, "m", {})
    assert ledger.execute(redis, [ledger.submit("m", "new", b"", interval=0.25)]) == [b"queued"]
    assert [pop(redis), pop(redis)] == [old, "new"]
    assert b"interval" not in claim(redis, old, "a")
    assert claim(redis, "new", "b")[b"interval"] == 250


def test_a_full_redis_that_cannot_take_our_library_is_drained_with_the_older_one(redis):
    load_version_1(redis)
    id = submit(redis, "m", {})
    redis.config_set("maxmemory", 1)
    ledger.load(redis)
    assert redis.fcall("tokenspool_version", 0) == 1
    assert claim(redis, id, "a")
    redis.function_flush()
    with pytest.raises(RedisFull):
        ledger.load(redis)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://host:1/2", "redis://host:1/2"),
        ("rediss://ann:secret@host", "rediss://ann:***@host"),
        ("redis://:s@e/c#r?et@host", "redis://:***@host"),
        ("redis://secret@host", "redis://***@host"),
        ("unix:///run/a@b.sock?password=secret&db=1", "unix:///run/a@b.sock?password=***&db=1"),
    ],
)
def test_a_redacted_url_keeps_all_but_its_password(url, shown):
    assert redact(url) == shown
