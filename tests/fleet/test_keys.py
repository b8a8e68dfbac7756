"""Making and revoking keys, and the limits that come with them."""

import collections
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support import batches, standin
from support.gateway import events
from support.stack import wait_until
from tests.producer.support import job_ids, write_rows
from tokenspool import InvalidJob, QuotaExceeded

JOB = {"model": "m", "prompt": "Hi", "max_tokens": 4}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def code_of(answer):
    return answer.status_code, answer.json()["error"]["code"]


def test_the_first_key_closes_a_running_gateway_and_nothing_opens_it_again(
    cli, caller, server, start_gateway
):
    gateway = start_gateway()
    assert gateway.http.get("/v1/models").status_code == 200
    made = cli("keys", "add", "acme")
    [secret] = made.stdout.splitlines()
    assert (made.status, made.stderr) == (0, "")
    assert code_of(gateway.http.get("/v1/models")) == (401, "invalid_api_key")
    assert gateway.http.get("/v1/models", headers={"x-api-key": secret}).status_code == 200

    stored = b"".join(server.redis.hvals("tokenspool:keys")).decode()
    assert hashlib.sha256(secret.encode()).hexdigest() in stored
    assert secret not in stored + cli("keys", "list").stdout

    exposed = start_gateway(host="0.0.0.0")  # With neither --api-key nor --no-auth.
    assert cli("keys", "revoke", "acme").status == 0
    later = start_gateway()
    assert {caller(each, secret).get("/jobs").status_code for each in (gateway, later)} == {401}
    server.redis.flushall()
    assert {each.http.get("/jobs").status_code for each in (gateway, exposed, later)} == {401}


def test_a_second_key_keeps_the_limits_and_set_changes_them(cli, add_key):
    def limits():
        names = "priority", "max_jobs", "tokens_per_day", "models"
        return [[each[name] for name in names] for each in cli("keys", "list", "--json").lines]

    add_key("acme", "--max-jobs", 5, "--model", "a", "--model", "b c")
    add_key("acme")
    assert limits() == [["normal", 5, None, ["a", "b c"]]] * 2
    cli("keys", "set", "acme", "--priority", "low")
    assert limits() == [["low", 5, None, ["a", "b c"]]] * 2
    cli("keys", "set", "acme", "--reset", "--tokens-per-day", 9)
    assert limits() == [["normal", None, 9, None]] * 2
    cli("keys", "revoke", "acme")
    add_key("acme", "--admin")
    assert limits() == [["high", None, None, None]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", "a:b"], "1 to 64 letters"),
        (["add", "a", "--max-jobs", 0], "max_jobs"),
        (["add", "a", "--model", ""], "models"),
        (["revoke", "nobody"], "no tenant named 'nobody'"),
        (["set", "nobody", "--max-jobs", 1], "no tenant named 'nobody'"),
    ],
)
def test_a_mistake_is_named_and_stores_nothing(cli, server, arguments, cause):
    outcome = cli("keys", *arguments)
    assert (outcome.status, outcome.stdout, cause in outcome.stderr) == (2, "", True)
    assert not server.redis.keys()


def test_64_racing_callers_on_two_gateways_never_pass_the_limit_on_jobs(
    add_key, caller, server, start_gateway, start_worker
):
    gateways, key = [start_gateway(), start_gateway()], add_key("acme", "--max-jobs", 10)
    callers = [caller(gateways[n % 2], key) for n in range(64)]
    with ThreadPoolExecutor(64) as pool:
        answers = [*pool.map(lambda http: http.post("/jobs", json=JOB), callers)]
        assert collections.Counter(each.status_code for each in answers) == {201: 10, 429: 54}
        refusal = next(each for each in answers if each.status_code == 429)
        assert (code_of(refusal)[1], refusal.headers["Retry-After"]) == ("quota_exceeded", "1")

        # Now jobs end as others arrive. The count is of the records, and not of the ledger's index.
        def complete(http):
            return [http.post("/v1/completions", json=JOB).status_code for _ in range(6)]

        count = """local n = 0
            for _, job in ipairs(redis.call('KEYS', 'tokenspool:job:*')) do
              if redis.call('HGET', job, 'state') ~= 'done' then n = n + 1 end
            end return n"""
        start_worker()
        racing, seen = [pool.submit(complete, http) for http in callers], set()
        while not all(each.done() for each in racing):
            seen.add(server.redis.eval(count, 0))
    statuses = [status for each in racing for status in each.result()]
    assert (max(seen) <= 10, {*statuses} <= {200, 429}) == (True, True)
    assert sum(
        row["jobs"] for row in callers[0].get("/usage").json()["usage"]
    ) == 10 + statuses.count(200)


def test_a_key_fixes_the_highest_priority(add_key, caller, start_gateway, start_worker):
    start_worker()
    gateway = start_gateway()
    usual, low = (caller(gateway, add_key(*each)) for each in (["a"], ["b", "--priority", "low"]))
    for asking in ({"priority": "high"}, {"service_tier": "priority"}, {"priority": -1}):
        assert code_of(usual.post("/v1/chat/completions", json=CHAT | asking)) == (403, "forbidden")
    assert usual.post("/tokenize", json={"prompt": "Hi"}).status_code == 200
    assert low.post("/v1/chat/completions", json=CHAT).json()["service_tier"] == "flex"
    assert (
        low.post("/v1/responses", json={"model": "m", "input": "Hi"}).json()["service_tier"]
        == "flex"
    )
    assert code_of(low.post("/jobs", json=JOB | {"priority": "normal"})) == (403, "forbidden")
    low.post("/jobs", json=JOB | {"prompt": "mute"})
    assert [job["priority"] for job in low.get("/jobs").json()["jobs"]] == ["low"]


def test_the_day_s_tokens_run_out_for_requests_runs_and_batches_alike(
    cli, add_key, client, start_gateway, start_worker
):
    start_worker()
    gateway = start_gateway()
    gateway.openai.api_key = add_key("acme", "--tokens-per-day", 10)
    for _ in range(2):
        assert gateway.openai.completions.create(**JOB).usage.total_tokens == 5
    with pytest.raises(openai.RateLimitError, match="10 tokens") as refusal:
        gateway.openai.completions.create(**JOB)
    wait = int(refusal.value.response.headers["Retry-After"])
    assert (refusal.value.code, abs(wait - -time.time() % 86_400) < 60) == ("quota_exceeded", True)
    with pytest.raises(QuotaExceeded):
        list(client.map([{"prompt": "Hi"}], tenant="acme"))
    write_rows("rows.jsonl", [{"prompt": "Hi"}])
    stopped = cli("run", "rows.jsonl", "--model", "m", "--tenant", "acme")
    assert (stopped.status, "10 tokens for the day" in stopped.stderr) == (2, True)

    batch = batches.create(gateway, batches.jsonl([batches.line(1, model="m", prompt="Hi")]))
    waiting = batches.wait_for(gateway, batch, lambda batch: batch.errors)
    assert (waiting.status, waiting.errors.data[0].code) == ("in_progress", "quota_exceeded")
    cli("keys", "set", "acme", "--tokens-per-day", 100)
    ended = batches.wait_for(gateway, batch)
    assert (ended.request_counts.completed, ended.errors) == (1, None)


def test_a_batch_keeps_to_its_key_s_models_and_leaves_room_for_its_other_requests(
    cli, add_key, server, start_gateway, start_worker
):
    start_worker()
    gateway = start_gateway(expect_model="other")
    gateway.openai.api_key = add_key("acme", "--max-jobs", 4, "--model", "m")
    lines = [batches.line(n, model="m" if n else "other", prompt="mute") for n in range(50)]
    batch = batches.create(gateway, batches.jsonl(lines))
    wait_until(lambda: len(job_ids(server.redis)) == 2)
    assert gateway.openai.completions.create(**JOB, seed=1).choices[0].text == standin.text(1, 4)
    with pytest.raises(openai.PermissionDeniedError, match="may have 4 at once"):
        gateway.openai.completions.create(**JOB, n=5)

    # Or the batch would only go on to its next lines.
    assert cli("cancel", "--tenant", "acme").stdout == "cancelled 2 jobs\n"
    ended = batches.wait_for(gateway, batch)
    codes = [line["error"]["code"] for line in batches.answers(gateway, ended)[1]]
    assert (ended.status, len(codes), codes.count("model_not_found")) == ("cancelled", 50, 1)
    assert not job_ids(server.redis)


def test_a_key_may_be_for_one_adapter_of_a_model_or_for_all(add_key, start_gateway):
    gateway = start_gateway()
    asked = [{"model": name} for name in ("m:a", "m:b", "m")]
    asked += [{"model": "m", "adapter": "b"}, {"model": "m:a", "adapter": "b"}]
    for allowed, statuses in ("m:a", [201, 404, 404, 404, 400]), ("m", [201, 201, 201, 201, 400]):
        key = {"authorization": f"Bearer {add_key(allowed.replace(':', ''), '--model', allowed)}"}
        answers = [gateway.http.post("/jobs", json=x | {"prompt": "a"}, headers=key) for x in asked]
        assert [each.status_code for each in answers] == statuses


def test_the_ledger_holds_a_tenant_to_its_limits_without_a_gateway(add_key, client):
    add_key("acme", "--model", "m", "--priority", "low", "--max-jobs", 1)
    for options in ({"model": "other"}, {"priority": "normal"}):
        with pytest.raises(InvalidJob) as refusal:
            client.submit({"prompt": "Hi"}, tenant="acme", **options)
        assert refusal.value.code == "forbidden"
    for _ in range(2):  # As after a lost reply.
        job = client.submit({"prompt": "Hi"}, tenant="acme", id="a")
    with pytest.raises(QuotaExceeded):
        client.submit({"prompt": "Hi"}, tenant="acme")
    job.cancel()
    client.submit({"prompt": "Hi"}, tenant="acme")
    assert [(each.tenant, each.priority) for each in client.jobs()] == [("acme", "low")]


def test_tenants_may_choose_the_same_names_and_a_token_dies_with_its_key(
    cli, add_key, caller, client, start_gateway, start_worker
):
    start_worker()
    gateway, urls = start_gateway(), {}
    for seed, name in enumerate("ab"):
        job = JOB | {"id": "x/1", "seed": seed, "notify": "done"}
        urls[name] = caller(gateway, add_key(name)).post("/jobs", json=job).json()["events"]
    for seed, (name, url) in enumerate(urls.items()):
        with gateway.http.stream("GET", url) as stream:
            assert "".join(chunk["text"] for _, chunk in events(stream)) == standin.text(seed, 4)
        notices = client.consumer(f"@{name}:done", "service").notices(timeout=0)
        assert [notice[:2] for notice in notices] == [(f"@{name}:x/1", "length")]
    cli("keys", "revoke", "a")
    assert [gateway.http.get(url).status_code for url in urls.values()] == [401, 200]
    too_long = caller(gateway, add_key("c")).post("/jobs", json=JOB | {"id": "x" * 1024})
    assert "at most 1,021 bytes" in too_long.json()["error"]["message"]
