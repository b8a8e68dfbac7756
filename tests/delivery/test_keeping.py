"""What the ledger keeps for a consumer group, and what it drops for a caller that has died."""

import pytest

from support.plain import fcall, published, result, submit, wait_for_chunk
from support.stack import wait_until

NOTICES = "tokenspool:done:n"


def test_nothing_expires_before_a_consumer_group_has_acknowledged_it(server, start_worker):
    redis = server.redis
    redis.xgroup_create(NOTICES, "group", "0", mkstream=True)
    start_worker(retention=1, step_seconds=0)

    def let_the_retention_pass():
        other = submit(redis, "m", {"max_tokens": 1})
        wait_until(lambda: fcall(redis, "status", other) == "unknown")

    ids = [submit(redis, "m", {"max_tokens": 1}, "NOTIFY", "n") for _ in range(300)]
    let_the_retention_pass()
    let_the_retention_pass()
    ids.append(submit(redis, "m", {"max_tokens": 1}, "NOTIFY", "n"))
    result(redis, ids[-1])
    [(_, notices)] = redis.xreadgroup("group", "me", {NOTICES: ">"})
    assert sorted(fields[b"id"].decode() for _, fields in notices) == sorted(ids)

    (unacknowledged, kept), *others = notices
    redis.xack(NOTICES, "group", *(entry for entry, _ in others))
    assert all(published(redis, id) for id in ids)
    wait_until(lambda: redis.keys("tokenspool:job:*") == [b"tokenspool:job:" + kept[b"id"]])
    redis.xack(NOTICES, "group", unacknowledged)
    wait_until(lambda: not redis.keys("tokenspool:[jsu][otn][br]*"))


@pytest.mark.parametrize("renewing", [False, True])
def test_a_callers_jobs_last_only_while_it_renews_its_lease(server, start_worker, renewing):
    redis = server.redis
    start_worker(max_jobs=1)
    lease = "CALLER", "me", "LEASE", 3
    running, queued = (submit(redis, "m", {"max_tokens": 10**6}, *lease) for _ in range(2))
    wait_for_chunk(redis, running)
    if renewing:
        assert fcall(redis, "renew", "me", 600) == "OK"
    later = submit(redis, "m", {}, "CALLER", "other", "LEASE", 4, "PRIORITY", "low")
    wait_until(lambda: fcall(redis, "status", later) in ("unknown", "done"))
    states = [fcall(redis, "status", id) for id in (running, queued)]
    assert states == (["running", "queued"] if renewing else ["unknown"] * 2)
