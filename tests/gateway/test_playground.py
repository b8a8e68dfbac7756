"""The page at `/`, in headless Chromium, as a desktop and as a phone."""

import math
import re

import pytest
from playwright.sync_api import expect

from support import standin
from support.checkpoints import SMOL
from support.gateway import Gateway
from support.stack import SHORT_LEASE, Worker, wait_until
from tests.gateway.page import *  # noqa: F403
from tests.gateway.page import button, generate, on_a_phone, on_both, output, submissions
from tokenspool import Client, Job


def shades(tokens):
    colours = tokens.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    return [float(colour.rstrip(")").split()[-1]) for colour in colours]


def shade_of(logprob):
    return pytest.approx(0.6 * (1 - math.exp(logprob)), abs=0.01)


def percentage(logprob):
    probability = math.exp(logprob)
    return (
        "<0.1%"
        if probability < 0.001
        else ">99.9%"
        if probability > 0.999
        else f"{probability:.1%}"
    )


def result_of(gateway, id):
    return gateway.http.get(f"/jobs/{id}").json()


@on_both
def test_tokens_are_shaded_by_probability_and_show_their_alternatives(
    page, pick, status, smol, smol_stack
):
    page.goto(smol.url)
    page.get_by_label("Send as").select_option("text")
    page.get_by_label("Temperature").fill("0")
    generate(page, "Once upon a", 6)
    status.to_contain_text("6 tokens")

    job = Job(prompt="Once upon a", max_tokens=6, temperature=0, top_logprobs=8)
    with Client(smol_stack.url, SMOL) as client:
        tops = client.submit(job).result().top_logprobs
    tokens = page.locator("#output span")
    assert tokens.all_text_contents() == [top[0].piece.decode() for top in tops]
    assert shades(tokens) == [shade_of(top[0].logprob) for top in tops]

    pick(tokens.nth(3))
    cells = page.locator("#alternatives td").all_text_contents()
    assert cells[::2] == [each.piece.decode().replace(" ", "·") for each in tops[3]]
    assert cells[1::2] == [percentage(each.logprob) for each in tops[3]]


def test_a_question_goes_as_a_chat_if_the_model_has_a_template(page, status, smol, gateway):
    page.goto(smol.url)
    page.get_by_label("Temperature").fill("0")
    generate(page, "What is the capital of France?", 12)
    status.to_contain_text("ended by: stop")
    assert output(page) == "The capital of France is Paris."
    expect(page.locator("#output .end")).to_be_visible()
    expect(page.get_by_text("Thinking")).to_be_hidden()

    page.goto(gateway.url)
    expect(page.get_by_label("Send as")).to_have_value("text")


@on_both
def test_thinking_is_folded_apart_from_the_answer(page, pick, status, thinker):
    page.goto(thinker.url)
    expect(page.get_by_label("Model")).to_have_value("thinker")
    sent = submissions(page)
    id = generate(page, "Well?", 12, reasoning_budget=5, seed=1)
    status.to_contain_text("12 tokens")
    result, thoughts = result_of(thinker, id), page.locator("#thoughts")
    assert sent[0].post_data_json["reasoning"] is True
    assert (thoughts.text_content(), output(page)) == (result["reasoning"], result["text"])
    expect(thoughts).to_be_hidden()
    page.get_by_text("Thinking").click()
    pick(thoughts.locator("span").nth(1))
    expect(page.locator("#alternatives td").first).to_be_visible()


@on_both
def test_model_text_stays_text(page, pick, status, tiny):
    page.goto(tiny.url)
    text = '<img src=x onerror="document.title=1"> &amp; \\x41 🦜 한글'
    generate(page, "Hi", 100, regex=re.sub(r"[.\\]", r"\\\g<0>", text))
    status.to_contain_text("ended by: stop")
    assert output(page) == text
    pick(page.locator("#output span").first)
    expect(page.locator("#alternatives .chosen")).to_contain_text("<")
    assert (page.locator("img").count(), page.title()) == (0, "tokenspool")


@on_both
def test_a_line_break_can_be_picked(page, pick, status, tiny):
    page.goto(tiny.url)
    generate(page, "Hi", 10, regex="1\n2")
    status.to_contain_text("ended by: stop")
    assert output(page) == "1\n2"
    line_break = page.locator("#output span").nth(1)
    assert line_break.bounding_box()["width"] > 8
    pick(line_break)
    expect(page.locator("#alternatives .chosen td").first).to_have_text("\\n")


def test_a_character_of_several_tokens_has_their_whole_probability(page, status, smol):
    page.goto(smol.url)
    page.get_by_label("Send as").select_option("text")
    page.get_by_label("Temperature").fill("0")
    id = generate(page, "a 🦜 a 🦜 a 🦜 a", 3)
    status.to_contain_text("3 tokens")
    result = result_of(smol, id)
    assert (result["text"], result["pieces"][0][:5]) == (" 🦜", " \\xf0")

    tokens, logprob = page.locator("#output span"), sum(result["logprobs"])
    assert (tokens.all_text_contents(), shades(tokens)) == ([" 🦜"], [shade_of(logprob)])
    tokens.hover()
    chosen = page.locator("#alternatives .chosen td").all_text_contents()
    assert chosen == ["·🦜", percentage(logprob)]
    assert "\\x" not in page.locator("#alternatives").text_content()


@on_a_phone
def test_a_tapped_token_and_its_alternatives_are_in_view_and_a_swipe_picks_no_other(
    page, status, tiny
):
    page.goto(tiny.url)
    generate(page, "Hi", 200, regex="[a-z ]*", min_tokens=200, seed=1)
    status.to_contain_text("200 tokens")
    token = page.locator("#output span").nth(60)
    token.evaluate("token => scrollBy(0, token.getBoundingClientRect().bottom - innerHeight + 9)")
    place = token.evaluate("token => token.getClientRects()[0]")
    page.touchscreen.tap(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
    expect(page.locator("#alternatives table")).to_be_in_viewport(ratio=1)
    box, sheet = token.bounding_box(), page.locator("#panel").bounding_box()
    assert 0 < box["y"] + box["height"] <= sheet["y"]

    scrolled, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 250), ("touchMove", 200), ("touchMove", 100)]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 90, "y": y}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_until(lambda: page.evaluate("scrollY") > scrolled)
    expect(token).to_have_class("shown")
    button(page, "Close").click()  # A tap would only stop the scrolling.
    expect(page.locator("#alternatives")).to_be_hidden()


@on_both
def test_a_click_on_generate_straight_after_typing_the_key_is_not_lost(page, status, locked):
    page.goto(locked.url)
    status.to_have_text("Type this gateway's API key.")
    page.get_by_label("Prompt").fill("Hi")
    page.get_by_label("Max tokens").fill("3")
    page.get_by_label("API key").fill("sesame")
    place = button(page, "Generate").bounding_box()
    page.mouse.move(place["x"] + 5, place["y"] + 5)
    page.mouse.down()
    expect(page.get_by_label("Model")).to_have_value("standin")
    assert button(page, "Generate").bounding_box() == place
    page.mouse.up()
    status.to_contain_text("3 tokens")


@pytest.mark.parametrize("key", ["barley", "sésame’"])  # noqa: RUF001
def test_a_wrong_key_is_called_wrong(page, status, locked, key):
    page.goto(locked.url)
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Tab")
    status.to_have_text("That API key is wrong.")


@on_both
def test_a_double_click_is_one_action(page, status, gateway):
    page.goto(gateway.url)
    expect(page.get_by_label("Model")).to_have_value("standin")
    sent = submissions(page)
    page.get_by_label("Prompt").fill("mute")
    button(page, "Generate").dblclick(delay=100)
    status.to_have_text("Waiting for the next token…")
    button(page, "Stop").dblclick(delay=100)
    status.to_contain_text("cancelled")
    [request] = sent
    assert result_of(gateway, request.post_data_json["id"])["finish_reason"] == "cancelled"

    # This job is over before the second click.
    page.get_by_label("Prompt").fill("Hi")
    page.get_by_label("Max tokens").fill("1")
    button(page, "Generate").click()
    status.to_contain_text("1 token")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    status.to_contain_text("1 token")
    assert len(sent) == 2


@on_both
def test_a_reload_goes_on_with_the_reply(page, status, locked):
    page.goto(locked.url)
    page.get_by_label("API key").fill("sesame")
    generate(page, "Hi", 100_000, seed=5)
    expect(page.locator("#output")).not_to_be_empty()
    before, sent = output(page), submissions(page)
    page.reload()
    expect(page.get_by_label("Prompt")).to_have_value("Hi")
    wait_until(lambda: len(output(page)) > len(before))
    button(page, "Stop").click()
    status.to_contain_text("cancelled")
    assert output(page) == standin.text(5, len(output(page).split()))
    assert not sent


def test_a_gateway_killed_in_mid_stream_loses_nothing_even_behind_a_proxy(
    page, status, tiny_stack, tmp_path
):
    settings = {"redis": tiny_stack.url, "api_key": "sesame"}
    with Gateway(tmp_path, **settings) as first, Client(tiny_stack.url) as client:
        page.goto(first.url)
        page.get_by_label("API key").fill("sesame")
        id = generate(page, "Hi", 1000, regex="[a-z ]*", min_tokens=1000, seed=1)
        page.wait_for_function("document.querySelector('#output span')")
        first.stop()
        status.to_have_text("Reconnecting…")
        before = output(page)
        with page.expect_response("**/events*"):
            page.route("**/jobs/**", lambda route: route.fulfill(status=502, body="Bad Gateway"))
        with Gateway(tmp_path, port=first.port, **settings):
            page.unroute("**/jobs/**")
            status.to_contain_text("1000 tokens")
        result = client.job(id).result()
    assert 0 < len(before) < len(result.text)
    assert output(page) == result.text
    assert page.locator("#output span").count() == 1000


def test_with_the_gateway_down_stop_is_kept_and_generate_says_why_not(
    page, status, standin_stack, tmp_path
):
    with Gateway(tmp_path, redis=standin_stack.url) as first:
        page.goto(first.url)
        id = generate(page, "mute", 5)
        status.to_have_text("Generating…")
    button(page, "Stop").click()
    status.to_have_text("Stopping, as soon as the gateway is back…")
    with Gateway(tmp_path, port=first.port, redis=standin_stack.url) as second:
        status.to_contain_text("cancelled")
        assert result_of(second, id)["finish_reason"] == "cancelled"
    button(page, "Generate").click()
    status.to_have_text("The gateway cannot be reached.")


def test_it_says_what_it_waits_for_when_there_is_no_worker(page, status, server, tmp_path):
    settings = {"command": standin.COMMAND, "step_seconds": 0.01, "lease": SHORT_LEASE}
    with Gateway(tmp_path, redis=server.url) as gateway:
        page.goto(gateway.url)
        status.to_have_text("No worker serves a model yet.")
        with Worker(server, "standin", **settings):
            expect(page.get_by_label("Model")).to_have_value("standin")
            generate(page, "Hi", 100_000, seed=5)
            expect(page.locator("#output")).not_to_be_empty()
        status.to_have_text("Waiting for a worker: none serves standin just now.")
        before = output(page)
        with Worker(server, "standin", **settings):
            status.to_have_text("Generating…")
            after = output(page)
        assert len(after) > len(before)
        assert after == standin.text(5, len(after.split()))

        server.redis.flushall()
        status.to_contain_text("The job is gone")
        expect(button(page, "Generate")).to_be_enabled()
