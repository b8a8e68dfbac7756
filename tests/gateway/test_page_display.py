"""What the page draws can be seen, read and picked, on each kind of screen."""

import pytest
import regex
from playwright.sync_api import expect

from tests.gateway.page import *  # noqa: F403
from tests.gateway.page import button, generate, last_chunk, on_a_phone, output, token_chunk, write

OTHERS = [(f" other{number}", 0.01) for number in range(7)]

# The contrast of each piece of text on screen with what is behind it, as WCAG 2 defines it.
CONTRASTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((c) => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  document.documentElement.style.backgroundColor = "Canvas";
  const behind = (node) =>
    node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  const texts = [
    ["h1, label, input, select, textarea, button:enabled, p, span, td", null],
    ["textarea", "::placeholder"], [".tokens i", "::before"],
  ];
  return texts.flatMap(([selector, pseudo]) => [...document.querySelectorAll(selector)]
    .filter((node) => node.checkVisibility()).map((node) => {
      const back = luminance(behind(node)) + 0.05;
      const front = luminance([...behind(node), getComputedStyle(node, pseudo).color]) + 0.05;
      return [node.outerHTML.slice(0, 40), Math.max(back / front, front / back)];
    }));
}"""


@pytest.fixture
def show(page, status, workerless):
    """Has the page show a reply of these chunks, and returns its spans."""

    def show(chunks):
        page.goto(workerless.url)
        write(workerless, generate(page, "Hi", 1000), [*chunks, last_chunk(len(chunks))])
        status.to_contain_text("ended by: length")
        return page.locator("#output span")

    return show


def overlap(one, other):
    return all(
        one[start] < other[start] + other[size] and other[start] < one[start] + one[size]
        for start, size in [("x", "width"), ("y", "height")]
    )


@on_a_phone
def test_each_span_of_a_real_reply_is_whole_graphemes_and_can_be_tapped(page, status, tiny):
    text = "I ❤️ you 👍🏽 नमस्ते"
    page.goto(tiny.url)
    generate(page, "Hi", 100, regex=text, seed=1)
    status.to_contain_text("ended by: stop")
    spans = page.locator("#output span:not(.end)")
    graphemes = [regex.findall(r"\X", each) for each in spans.all_text_contents()]
    assert [one for each in graphemes for one in each] == regex.findall(r"\X", text)
    for span in spans.all():
        span.tap()
        expect(span).to_have_class("shown")


@on_a_phone
def test_a_grapheme_that_comes_in_several_chunks_is_one_span(page, workerless):
    page.goto(workerless.url)
    id, spans = generate(page, "Hi", 100), page.locator("#output span")
    texts = ["❤", "\ufe0f", "👍", "🏽", "क", "ु", "🇫", "🇷", "🇩", "🇪", "\r", "\n"]
    write(workerless, id, [token_chunk(texts[0])])
    spans.tap()
    write(workerless, id, [*map(token_chunk, texts)])
    page.wait_for_function("text => output.textContent === text", arg="".join(texts))
    assert spans.all_text_contents() == ["❤️", "👍🏽", "कु", "🇫🇷", "🇩🇪", "\r\n"]
    assert page.locator("#alternatives .chosen td").all_text_contents() == ["❤️", "25.0%"]


@on_a_phone
def test_a_token_that_prints_nothing_has_a_mark_and_a_name(page, show):
    spans = show([*map(token_chunk, ["a", "\u200b", "b"])])
    assert spans.nth(1).bounding_box()["width"] > 8
    spans.nth(1).tap()
    expect(page.locator("#alternatives .chosen td").first).to_have_text("U+200B")
    assert output(page) == "a\u200bb"


@pytest.mark.parametrize("screen", ["desktop", "narrow", "phone", "sideways"])
def test_a_token_and_its_alternatives_are_both_in_view_until_escape(page, show, pick, screen):
    spans = show([token_chunk(" word", others=OTHERS)] * 150)
    table = page.locator("#alternatives table")
    # The first line as it comes into view, one from the middle at the top, and the last.
    for index, edge in [(0, "end"), (75, "start"), (149, "end")]:
        span = spans.nth(index)
        span.evaluate("(span, block) => span.scrollIntoView({ block })", edge)
        pick(span)
        expect(span).to_have_class("shown")
        expect(table).to_be_in_viewport(ratio=0.99, timeout=5000)
        expect(span).to_be_in_viewport(ratio=0.9, timeout=5000)
        # Only an upright phone has its alternatives over the rest of the reply.
        clear = span if screen == "phone" else page.locator("#output")
        assert not overlap(clear.bounding_box(), page.locator("#panel").bounding_box())
        page.keyboard.press("Escape")
        assert table.is_hidden()


def test_no_probability_is_rounded_to_nothing_or_to_certainty(page, show):
    show([token_chunk("a", 0.9996, [("b", 0.002), ("c", 0.0004)])]).hover()
    cells = page.locator("#alternatives td + td")
    assert cells.all_text_contents() == [">99.9%", "0.2%", "<0.1%"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_4_5(page, status, show, scheme):
    page.emulate_media(color_scheme=scheme)
    show([token_chunk("a\n", 0.0001, OTHERS)]).hover()
    contrasts = page.evaluate(CONTRASTS)
    page.route("**/jobs", lambda route: route.abort())
    button(page, "Generate").click()
    status.to_have_text("The gateway cannot be reached.")
    contrasts += page.evaluate(CONTRASTS)
    assert [(text, contrast) for text, contrast in contrasts if contrast < 4.5] == []


@pytest.mark.parametrize("screen", ["phone", "sideways"])
def test_every_control_is_44_px_high_on_a_touch_screen(page, show):
    show([{"reasoning": "Hm."}, token_chunk("a")]).tap()
    controls = page.locator("input, select, textarea, button, summary").filter(visible=True)
    assert min(each.bounding_box()["height"] for each in controls.all()) >= 44
