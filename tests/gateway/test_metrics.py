"""The gateway's /metrics and request ids, and the worker's counts of cache hits and pauses."""

import re

from support import standin
from support.gateway import Gateway
from support.scraping import scrape, total
from support.stack import Worker, free_port, wait_until
from tokenspool import Client


def test_the_queue_is_reported_with_no_worker_and_not_at_all_with_no_redis(server, tmp_path):
    model = 'a "quoted\\ model'
    with Gateway(tmp_path, redis=server.url) as gateway, Client(server.url, model) as client:
        with Worker(server, model, command=standin.COMMAND):
            assert scrape(gateway.port)["tokenspool_ready_workers", model] == 1
            client.submit({"prompt": "mute"})
            wait_until(lambda: scrape(gateway.port)["tokenspool_leased_jobs", model] == 1)
        wait_until(lambda: scrape(gateway.port)["tokenspool_ready_workers", model] == 0)
        for priority in ("high", "low", "low"):
            client.submit({"prompt": "Hi"}, priority=priority)
        wait_until(lambda: scrape(gateway.port)["tokenspool_queue_age_seconds", model] > 0)

        metrics = scrape(gateway.port)
        depths = {key[2]: n for key, n in metrics.items() if key[0] == "tokenspool_queued_jobs"}
        # The dead worker's job must count somewhere, or no autoscaler would start its successor.
        orphans = depths.pop("takeover") + metrics["tokenspool_leased_jobs", model]
        assert (depths, orphans) == ({"high": 1, "normal": 0, "low": 2}, 1)

        server.stop()
        reported = {key[0] for key in scrape(gateway.port)}
        assert "tokenspool_http_requests_total" in reported
        assert "tokenspool_queued_jobs" not in reported


def test_requests_are_counted_by_route_whatever_a_caller_makes_up(standin_stack, tmp_path):
    with Gateway(tmp_path, redis=standin_stack.url) as gateway:
        for number in range(2):
            gateway.openai.completions.create(model="standin", prompt="Hi")
            gateway.http.get(f"/jobs/missing-{number}")
            gateway.http.request("PURGE", f"/made-up-{number}")
        metrics = scrape(gateway.port)
    counts = {key[1:]: n for key, n in metrics.items() if key[0].endswith("http_requests_total")}
    assert counts == {
        ("POST", "/v1/completions", "200"): 2,
        ("GET", "/jobs/{id}", "404"): 2,
        ("other", "other", "404"): 2,
    }
    assert metrics["tokenspool_http_request_seconds_count", "POST", "/v1/completions"] == 2
    assert metrics["tokenspool_http_open_requests",] == 1  # The scrape itself.


def test_every_answer_has_a_request_id_which_is_the_callers_if_that_is_plain(server, tmp_path):
    with Gateway(tmp_path, redis=server.url, api_key="unused") as gateway:

        def id_for(given):
            refused = gateway.http.get("/metrics", headers={"X-Request-Id": given})
            assert refused.status_code == 401
            return refused.headers["x-request-id"]

        assert id_for("order-17.a") == "order-17.a"
        ours = {id_for("a b\tERROR"), id_for("x" * 129), gateway.openai.models.list()._request_id}
        assert len(ours) == 3
        assert all(re.fullmatch("req_[0-9a-f]{32}", id) for id in ours)


def test_the_id_of_a_request_that_gets_a_500_is_in_the_log(server, tmp_path):
    with Gateway(tmp_path, redis=server.url) as gateway:
        server.redis.set("tokenspool:job:damaged", "not a hash")
        failed = gateway.http.get("/jobs/damaged")
        assert failed.status_code == 500
        wait_until(lambda: failed.headers["x-request-id"] in gateway.log())


def test_a_worker_counts_prefix_cache_hits_and_preemptions(server, tiny_folder):
    port = free_port()
    settings = {"name": "tiny", "threads": 1, "kv_tokens": 512, "metrics_port": port}
    with Worker(server, tiny_folder, **settings), Client(server.url, "tiny") as client:
        for last in (1, 2):
            client.submit({"prompt_token_ids": [*range(100, 164), last], "max_tokens": 1}).result()
        assert total(port, "cache_queried_tokens_total") == 130
        assert total(port, "cached_tokens_total") == 64
        assert total(port, "preemptions_total") == 0

        list(client.map([{"prompt": "Hi", "max_tokens": 400, "ignore_eos": True}] * 3))
        assert total(port, "preemptions_total") > 0
