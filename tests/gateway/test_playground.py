"""The page at `/`, in headless Chromium."""

import math
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.checkpoints import SMOL
from support.gateway import Gateway
from tokenspool import Client, Job

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.set_default_timeout(120_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def generate(page, prompt, max_tokens, **more_fields):
    """Fill in the form and send it. Returns the job's id."""
    if more_fields:
        page.route(
            "**/jobs",
            lambda route: route.continue_(post_data=route.request.post_data_json | more_fields),
        )
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    with page.expect_response("**/jobs") as submitted:
        page.get_by_role("button", name="Generate").click()
    return submitted.value.json()["id"]


def test_tokens_are_shaded_by_probability_and_show_their_alternatives(page, smol, smol_stack):
    page.goto(smol.url)
    page.get_by_label("Temperature").fill("0")
    generate(page, "Once upon a", 6)
    expect(page.get_by_role("status")).to_contain_text("6 tokens")

    job = Job(prompt="Once upon a", max_tokens=6, temperature=0, top_logprobs=8)
    with Client(smol_stack.url, SMOL) as client:
        tops = client.submit(job).result().top_logprobs
    tokens = page.locator("#output span")
    assert tokens.all_text_contents() == [top[0].piece.decode() for top in tops]
    colours = tokens.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    shades = [float(colour.rstrip(")").split()[-1]) for colour in colours]
    assert shades == pytest.approx([0.6 * (1 - math.exp(top[0].logprob)) for top in tops], abs=0.01)

    tokens.nth(3).hover()
    cells = page.locator("#alternatives td").all_text_contents()
    assert cells[::2] == [each.piece.decode().replace(" ", "·") for each in tops[3]]
    assert cells[1::2] == [f"{math.exp(each.logprob):.1%}" for each in tops[3]]


def test_model_text_stays_text(page, tiny):
    page.goto(tiny.url)
    text = '<img src=x onerror="document.title=1"> &amp; \\x41 🦜 한글'
    generate(page, "Hi", 100, regex=re.sub(r"[.\\]", r"\\\g<0>", text))
    expect(page.get_by_role("status")).to_contain_text("ended by: stop")
    assert page.locator("#output").text_content() == text
    page.locator("#output span").first.hover()
    expect(page.locator("#alternatives .chosen")).to_contain_text("<")
    assert (page.locator("img").count(), page.title()) == (0, "tokenspool")


def test_a_gateway_killed_in_mid_stream_loses_nothing(page, tiny_stack, tmp_path):
    settings = {"redis": tiny_stack.url, "api_key": "sesame"}
    with Gateway(tmp_path, **settings) as first, Client(tiny_stack.url) as client:
        page.goto(first.url)
        page.get_by_label("API key").fill("sesame")
        id = generate(page, "Hi", 1000, regex="[a-z ]*", min_tokens=1000, seed=1)
        page.wait_for_function("document.querySelector('#output span')")
        first.stop()
        expect(page.get_by_role("status")).to_have_text("Reconnecting…")
        before = page.locator("#output").text_content()
        with Gateway(tmp_path, port=first.port, **settings):
            expect(page.get_by_role("status")).to_contain_text("1000 tokens")
        result = client.job(id).result()
    assert 0 < len(before) < len(result.text)
    assert page.locator("#output").text_content() == result.text
    assert page.locator("#output span").count() == 1000


def test_stop_cancels_the_job(page, gateway):
    page.goto(gateway.url)
    id = generate(page, "mute", 5)
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_contain_text("cancelled")
    assert gateway.http.get(f"/jobs/{id}").json()["finish_reason"] == "cancelled"
