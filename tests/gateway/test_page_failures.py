"""When something fails, the page says what, keeps what it has, and goes on once it can."""

import contextlib
import json
import signal
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from support import standin
from support.gateway import Gateway
from support.stack import DURABLE, RedisServer, Worker, wait_until
from tests.gateway.page import *  # noqa: F403
from tests.gateway.page import button, generate, last_chunk, output, submissions, token_chunk, write

CHANGED = {"finish_reason": "error", "error": {"code": "output_changed", "message": "It changed."}}


@pytest.fixture(autouse=True)
def hurried(page):
    """The page's pause between tries, and the silence that it allows, pass ten times as fast."""
    page.add_init_script("""{
      const [later, now] = [setTimeout, Date.now];
      window.setTimeout = (act, ms, ...more) => later(act, ms === 1000 ? 100 : ms, ...more);
      Date.now = () => 10 * now();
    }""")


@contextlib.contextmanager
def frozen(program):
    program.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        program.process.send_signal(signal.SIGCONT)


def answer_events_with(page, *answers):
    """Stand in for the next reads of events, each with a list of ids and chunks, or with a 204.

    Returns a list that gains each read's `after`. Reads beyond the answers reach the gateway.
    """
    afters, answers = [], list(answers)

    def answer(route):
        afters.append(parse_qs(urlsplit(route.request.url).query).get("after", [None])[0])
        if not answers:
            return route.continue_()
        if (events := answers.pop(0)) == 204:
            return route.fulfill(status=204)
        body = "".join(
            (f"id: {id}\n" if id else "") + f"data: {json.dumps(chunk)}\n\n" for id, chunk in events
        )
        return route.fulfill(content_type="text/event-stream", body=body)

    page.route("**/events*", answer)
    return afters


def test_after_a_change_of_key_a_reply_goes_on_or_ends_with_the_reason(
    page, status, workerless, tmp_path
):
    settings = {"redis": workerless.server.url, "expect_model": "m"}
    key, reply = page.get_by_label("API key"), page.locator("#output")
    with Gateway(tmp_path, api_key="old", **settings) as first:
        page.goto(first.url)
        key.fill("old")
        id = generate(page, "Hi", 100)
        write(workerless, id, [{"text": "one"}])
        expect(reply).to_have_text("one")
    with Gateway(tmp_path, port=first.port, api_key="new", **settings):
        write(workerless, id, [{"text": "one"}, {"text": " two"}])
        status.to_contain_text("API key")
        key.fill("new")
        expect(reply).to_have_text("one two")

        key.fill("old")
        button(page, "Stop").click()
        reason = "The job could not be stopped. That API key is wrong."
        status.to_have_text(reason)
        page.reload()
        expect(button(page, "Generate")).to_be_enabled()
        expect(page.get_by_text(reason)).to_be_visible()
        expect(reply).to_have_text("one two")


def test_a_model_appears_after_generate_was_pressed_with_no_worker(page, status, server, tmp_path):
    with Gateway(tmp_path, redis=server.url) as gateway:
        page.goto(gateway.url)
        status.to_have_text("No worker serves a model yet.")
        page.get_by_label("Prompt").fill("Hi")
        button(page, "Generate").click()
        status.to_have_text("No worker serves a model yet.")
        with Worker(server, "standin", command=standin.COMMAND):
            expect(page.get_by_label("Model")).to_have_value("standin")
            status.to_be_empty()


def test_a_dead_redis_is_named_and_the_reply_goes_on_after_it(page, status, tmp_path):
    with (
        RedisServer(tmp_path, *DURABLE) as server,
        Gateway(tmp_path, redis=server.url, expect_model="m") as gateway,
    ):
        gateway.server = server
        page.goto(gateway.url)
        id = generate(page, "Hi", 100)
        write(gateway, id, [{"text": "one"}])
        expect(page.locator("#output")).to_have_text("one")
        server.stop()
        status.to_contain_text("Redis is unavailable.")
        server.start()
        write(gateway, id, [{"text": "one"}, {"text": " two"}, last_chunk(2)])
        status.to_contain_text("2 tokens")
    assert output(page) == "one two"


@pytest.mark.parametrize("part", ["The gateway", "Redis"])
def test_a_frozen_part_is_named_and_the_reply_goes_on_after_it(page, status, workerless, part):
    page.goto(workerless.url)
    id = generate(page, "Hi", 100)
    write(workerless, id, [{"text": "one"}])
    expect(page.locator("#output")).to_have_text("one")
    with frozen(workerless.server if part == "Redis" else workerless):
        status.to_contain_text(f"{part} is not answering.")
    write(workerless, id, [{"text": "one"}, {"text": " two"}, last_chunk(2)])
    status.to_contain_text("2 tokens")
    assert output(page) == "one two"


def test_a_job_that_ended_while_the_tab_was_away_keeps_its_closing_status(page, status, workerless):
    page.goto(workerless.url)
    id = generate(page, "Hi", 100)
    page.goto("about:blank")
    write(workerless, id, [token_chunk("one"), last_chunk(1)])
    held = []
    page.route("**/queues", lambda route: held.append(route))
    page.goto(workerless.url)
    status.to_have_text("1 token, ended by: length")
    # The list of models comes last, and its news must not take the status's place.
    wait_until(lambda: page.title() and held)  # Routes are handled only during a call to the page.
    held[0].fulfill(json={"queues": [{"model": "m"}, {"model": "late"}]})
    expect(page.locator("#model option")).to_have_count(2)
    assert page.get_by_role("status").text_content() == "1 token, ended by: length"


def test_a_finished_reply_outlasts_a_reload_and_its_job(page, status, workerless):
    page.goto(workerless.url)
    write(workerless, generate(page, "Hi", 100), [token_chunk("one"), last_chunk(1)])
    status.to_contain_text("1 token")
    page.route("**/jobs/**", lambda route: route.abort())
    page.reload()
    assert page.locator("#output span").all_text_contents() == ["one"]
    status.to_have_text("1 token, ended by: length")
    expect(page.get_by_label("Prompt")).to_have_value("Hi")


@pytest.mark.parametrize("refuser", ["network", "gateway", "worker"])
def test_a_send_that_fails_leaves_the_last_reply_and_its_status(page, status, tiny, refuser):
    page.goto(tiny.url)
    generate(page, "Hi", 10, regex="one")
    status.to_contain_text("ended by: stop")
    closing = page.get_by_role("status").text_content()
    if refuser == "network":
        page.route("**/jobs", lambda route: route.abort())
    elif refuser == "gateway":
        page.route("**/jobs", lambda route: route.continue_(post_data="{"))
    else:
        page.get_by_label("Prompt").fill("long " * 20_000)
    button(page, "Generate").click()
    status.to_have_class("error")
    assert output(page) == "one"
    expect(page.get_by_text(closing)).to_be_visible()
    page.reload()
    assert output(page) == "one"


@pytest.mark.parametrize("sign", [[(None, CHANGED)], 204], ids=["event", "no_content"])
def test_a_reply_that_redis_changed_is_read_again_from_its_start(page, status, gateway, sign):
    page.goto(gateway.url)
    afters = answer_events_with(page, [("7-0f+a/=", {"text": "lost"})], sign)
    sent = submissions(page)
    generate(page, "Hi", 3, seed=5)
    status.to_have_text("3 tokens, ended by: length")
    assert output(page) == standin.text(5, 3)
    assert (afters, len(sent)) == ([None, "7-0f+a/=", None], 1)


def test_a_reply_that_keeps_changing_is_read_three_times_at_most(page, status, gateway):
    page.goto(gateway.url)
    afters = answer_events_with(page, *[[("1-a", {"text": "lost"}), (None, CHANGED)]] * 4)
    generate(page, "Hi", 3)
    status.to_have_text("It changed.")
    assert (afters, output(page)) == ([None] * 3, "")
