"""The page at `/` in headless Chromium: the fixtures and the steps that its tests share."""

import math
import shutil

import msgpack
import pytest
from playwright.sync_api import expect, sync_playwright

from support import plain
from support.gateway import Gateway

# The fixtures, which a test module takes with `import *`.
__all__ = ["browser", "locked", "page", "pick", "screen", "status"]

expect.set_options(timeout=60_000)

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True},
    "sideways": {"viewport": {"width": 667, "height": 320}, "is_mobile": True, "has_touch": True},
    "narrow": {"viewport": {"width": 500, "height": 600}},
}
on_a_phone = pytest.mark.parametrize("screen", ["phone"])
on_both = pytest.mark.parametrize("screen", ["desktop", "phone"])


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
def page(browser, screen):
    page = browser.new_page(**SCREENS[screen])
    page.set_default_timeout(60_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page_width = page.evaluate("document.documentElement.scrollWidth")
    page.close()
    assert not errors
    assert page_width <= SCREENS[screen]["viewport"]["width"]


@pytest.fixture
def pick(screen):
    return lambda token: token.tap() if SCREENS[screen].get("has_touch") else token.hover()


@pytest.fixture
def status(page):
    return expect(page.get_by_role("status"))


@pytest.fixture(scope="module")
def locked(standin_stack, tmp_path_factory):
    settings = {"redis": standin_stack.url, "api_key": "sesame"}
    with Gateway(tmp_path_factory.mktemp("gateway"), **settings) as gateway:
        yield gateway


def write(gateway, id, chunks):
    """Make these the job's chunks so far. Unlike a worker, a test can cut them where it likes."""
    at_once = gateway.server.redis.pipeline().delete(plain.stream(id))
    for seq, chunk in enumerate(chunks, 1):
        at_once.xadd(plain.stream(id), {"chunk": msgpack.packb(chunk)}, id=f"{seq}-0")
    at_once.execute()


def token_chunk(text, probability=0.5, others=()):
    """A chunk of one token. `others` are its alternatives, each as a text and a probability."""
    top = [
        [id, piece.encode(), math.log(p)]
        for id, (piece, p) in enumerate([(text, probability), *others])
    ]
    return {
        "text": text,
        "token_ids": [0],
        "pieces": [text.encode()],
        "logprobs": [math.log(probability)],
        "top_logprobs": [top],
    }


def last_chunk(count):
    return {"finish_reason": "length", "completion_tokens": count}


def button(page, name):
    return page.get_by_role("button", name=name)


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
        button(page, "Generate").click()
    return submitted.value.json()["id"]


def submissions(page):
    """A list that gains each job that the page sends from now on."""
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    return sent


def output(page):
    return page.locator("#output").text_content()
