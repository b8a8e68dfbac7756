"""The native routes."""

import uuid
from urllib.parse import quote

import pytest

from support import standin
from support.gateway import Gateway, events
from support.stack import wait_until
from tests.gateway.shapes import check_error
from tokenspool import Client


def submit(gateway, **fields):
    response = gateway.http.post("/jobs", json={"model": "standin", "prompt": "Hi", **fields})
    assert response.status_code == 201, response.text
    return response.json()


def finished(gateway, path):
    return wait_until(lambda: (job := gateway.http.get(path).json())["status"] == "done" and job)


def test_events_are_the_streams_entries_and_the_job_is_their_fold(tiny, tiny_stack):
    fields = {"prompt": "🦜\\", "echo": True, "top_logprobs": 2, "include": ["prompt_pieces"]}
    job = submit(tiny, model="tiny", max_tokens=60, **fields)
    with tiny.http.stream("GET", job["events"]) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        ids, chunks = zip(*events(response), strict=True)
    entries = tiny_stack.redis.xrange(f"tokenspool:stream:{job['id']}")
    assert list(ids) == [id.decode() for id, _ in entries]
    with Client(tiny_stack.url) as client:
        result = client.job(job["id"]).result().model_dump(mode="json")
    assert "".join(chunk.get("text", "") for chunk in chunks) == result["text"]
    assert chunks[0]["prompt_pieces"][-1] == "\\\\"
    assert tiny.http.get(f"/jobs/{job['id']}").json() == result | {"status": "done"}


def test_the_openai_package_reaches_the_native_routes(gateway):
    client = gateway.openai.with_options(base_url=gateway.url)
    job = client.post("/jobs", body={"model": "standin", "prompt": "mute"}, cast_to=object)
    path = f"/jobs/{job['id']}"
    wait_until(lambda: client.get(path, cast_to=object)["status"] == "running")
    assert client.delete(path, cast_to=object) == {"id": job["id"], "status": "running"}
    assert client.get(path, cast_to=object)["finish_reason"] == "cancelled"
    assert '"finish_reason":"cancelled"' in client.get(job["events"], cast_to=str)


def test_leaving_events_does_not_cancel_and_another_gateway_resumes(
    gateway, standin_stack, tmp_path
):
    with Gateway(tmp_path, redis=standin_stack.url) as other:
        job = submit(gateway, seed=4, max_tokens=200)
        with gateway.http.stream("GET", job["events"]) as response:
            seen = [each for _, each in zip(range(3), events(response), strict=False)]
        headers = {"Last-Event-ID": seen[-1][0]}
        with other.http.stream("GET", job["events"] + "?after=1-0", headers=headers) as response:
            seen += events(response)
    assert [id for id, _ in seen] == [f"{seq}-0" for seq in range(1, 201)]
    assert "".join(chunk["text"] for _, chunk in seen) == standin.text(4, 200)


def test_a_reader_past_the_last_event_is_told_not_to_come_back(gateway):
    job = submit(gateway, max_tokens=3)
    finished(gateway, f"/jobs/{job['id']}")
    assert [id for id, _ in events(gateway.http.get(job["events"] + "?after=2"))] == ["3-0"]
    assert gateway.http.get(job["events"], headers={"Last-Event-ID": "3-0"}).status_code == 204
    assert gateway.http.get(job["events"], headers={"Last-Event-ID": "$"}).status_code == 400


@pytest.mark.parametrize("ending", ["/events", " {*}:한?#%2F", "\r\nSet-Cookie: a"])
def test_any_id_works_and_a_second_submit_is_the_same_job_or_a_conflict(gateway, ending):
    id = uuid.uuid4().hex + ending
    job = submit(gateway, id=id, seed=1, max_tokens=2, priority="high", expires=600)
    assert submit(gateway, id=id, seed=1, max_tokens=2) == job
    result = finished(gateway, f"/jobs/{quote(id, safe='')}")
    assert (result["id"], result["text"]) == (id, standin.text(1, 2))
    assert len(list(events(gateway.http.get(job["events"])))) == 2
    conflict = gateway.http.post("/jobs", json={"model": "standin", "id": id, "prompt": "other"})
    assert (conflict.status_code, check_error(conflict)["code"]) == (409, "job_conflict")


def test_a_failed_job_is_read_with_its_error(tiny):
    job = submit(tiny, model="tiny", prompt=None, prompt_token_ids=[5] * 2049)
    assert finished(tiny, f"/jobs/{job['id']}")["error"]["code"] == "prompt_too_long"


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_new_tokens", 3), ("model", None), ("priority", "top"), ("expires", 0), ("id", 5)],
)
def test_a_bad_field_is_refused_by_name(gateway, name, value):
    response = gateway.http.post("/jobs", json={"model": "standin", "prompt": "Hi", name: value})
    assert (response.status_code, check_error(response)["param"]) == (400, name)


@pytest.mark.parametrize(("method", "path"), [("GET", ""), ("DELETE", ""), ("GET", "/events")])
def test_an_unknown_job_is_a_404(gateway, method, path):
    response = gateway.http.request(method, f"/jobs/nobody{path}")
    assert (response.status_code, check_error(response)["code"]) == (404, "job_not_found")
