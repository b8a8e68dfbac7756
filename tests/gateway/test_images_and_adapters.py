"""Every API takes images, and an adapter as the model BASE:NAME."""

import json

import openai
import pytest
from playwright.sync_api import expect

from support.gateway import Gateway
from support.seeing import data_url, picture, saved, user
from support.stack import wait_until
from tests.gateway.page import *  # noqa: F403
from tests.gateway.page import generate, on_both, output

QUESTION, TOKENS, ADAPTED = "What is this?", 5, "seeing:team:a"
URL = data_url(picture(1))
TEXT = {"type": "text", "text": QUESTION}


@pytest.fixture(scope="module")
def seeing(seeing_stack, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), redis=seeing_stack.url) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def expected(seeing_stack):
    peers = {"seeing": seeing_stack.peer, ADAPTED: seeing_stack.adapted}
    texts = {name: peer.text([user(picture(1), QUESTION)], TOKENS) for name, peer in peers.items()}
    assert texts["seeing"] != texts[ADAPTED]
    return texts


def chat_body(model, url):
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, TEXT]}
    ]
    return {"model": model, "messages": messages, "max_tokens": TOKENS, "temperature": 0}


def by_chat(gateway, model, url):
    answer = gateway.openai.chat.completions.create(**chat_body(model, url))
    return answer.model, answer.choices[0].message.content


def by_responses(gateway, model, url, **more):
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    asked = {"input": [{"role": "user", "content": parts}], "max_output_tokens": TOKENS}
    answer = gateway.openai.responses.create(model=model, temperature=0, **asked, **more)
    while answer.status in ("queued", "in_progress"):
        answer = gateway.openai.responses.retrieve(answer.id)
    return answer.model, answer.output_text


def in_the_background(gateway, model, url):
    return by_responses(gateway, model, url, background=True)


def by_messages(gateway, model, url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    image = {"type": "image", "source": source if url == URL else {"type": "url", "url": url}}
    messages = [{"role": "user", "content": [image, TEXT]}]
    answer = gateway.anthropic.messages.create(
        model=model, messages=messages, max_tokens=TOKENS, extra_body={"temperature": 0}
    )
    return answer.model, answer.content[0].text


def by_batch(gateway, model, url):
    client, route = gateway.openai, "/v1/chat/completions"
    line = {"custom_id": "a", "method": "POST", "url": route, "body": chat_body(model, url)}
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h")
    id = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
    answer = json.loads(client.files.content(id).text)["response"]["body"]
    return answer["model"], answer["choices"][0]["message"]["content"]


def by_jobs(gateway, model, url):
    id = gateway.http.post("/jobs", json=chat_body(model, url)).json()["id"]
    wait_until(lambda: gateway.http.get(f"/jobs/{id}").json().get("finish_reason"))
    return model, gateway.http.get(f"/jobs/{id}").json()["text"]


@pytest.mark.parametrize("model", ["seeing", ADAPTED])
@pytest.mark.parametrize(
    "ask", [by_chat, by_responses, in_the_background, by_messages, by_batch, by_jobs]
)
def test_an_api_says_what_transformers_does(seeing, expected, ask, model):
    assert ask(seeing, model, URL) == (model, expected[model])


@pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages])
def test_a_url_is_refused_and_not_fetched(seeing, ask):
    with pytest.raises(Exception, match="no URL is fetched") as refusal:
        ask(seeing, "seeing", f"{seeing.url}/picture.png")
    assert refusal.value.status_code == 400
    assert "picture.png" not in seeing.log()


def test_a_prompt_with_an_image_can_be_scored_counted_and_judged(seeing, seeing_stack):
    body = chat_body(ADAPTED, URL)
    tokens = len(seeing_stack.peer.greedy([user(picture(1), QUESTION)], 1)[0])
    scored = seeing.http.post("/v1/chat/completions", json=body | {"prompt_logprobs": 0}).json()
    assert len(scored["prompt_logprobs"]) == tokens
    counted = seeing.http.post("/tokenize", json={"model": ADAPTED, "messages": body["messages"]})
    assert counted.json()["count"] == tokens

    def decision(url):
        image = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
        asked = {"input": image, "questions": [{"type": "predicate", "instructions": "Is it red?"}]}
        answer = seeing.http.post("/v1/decisions", json={"model": ADAPTED, **asked})
        return answer.raise_for_status().json()["answers"]

    assert decision(URL) == decision(URL) != decision(data_url(picture(2)))


def test_the_next_response_still_sees_the_image(seeing, seeing_stack):
    asked = {"model": "seeing", "temperature": 0, "max_output_tokens": TOKENS}
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": URL}]}]
    first = seeing.openai.responses.create(input=image, **asked)
    second = seeing.openai.responses.create(input="So?", previous_response_id=first.id, **asked)
    chat = [user(picture(1)), {"role": "assistant", "content": first.output_text}, user("So?")]
    assert second.output_text == seeing_stack.peer.text(chat, TOKENS)


def test_adapters_are_listed_and_one_that_no_worker_has_is_named(seeing):
    assert {"seeing", ADAPTED} <= {each.id for each in seeing.openai.models.list()}
    assert seeing.openai.models.retrieve(ADAPTED).parent == "seeing"
    for name in "b", "../base":
        with pytest.raises(openai.BadRequestError, match=f"named .?'{name}"):
            by_chat(seeing, f"seeing:{name}", URL)


@on_both
def test_the_page_sends_an_image_to_an_adapter(page, status, seeing, expected):
    page.goto(seeing.url)
    page.get_by_label("Model").select_option(ADAPTED)
    page.get_by_label("Temperature").fill("0")
    files = [
        {"name": "a.png", "mimeType": "image/png", "buffer": saved(picture(n))} for n in (2, 1)
    ]
    page.get_by_label("Images").set_input_files(files)
    expect(page.get_by_alt_text("Remove image")).to_have_count(2)
    page.get_by_alt_text("Remove image 1").click()
    generate(page, QUESTION, TOKENS)
    status.to_contain_text(f"{TOKENS} tokens")
    assert output(page) == expected[ADAPTED]
