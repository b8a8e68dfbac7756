"""Every route of the gateway, called by those who must learn nothing from it."""

import hashlib
import re
from unittest.mock import MagicMock
from urllib.parse import unquote

from fastapi.routing import iter_route_contexts

from support import batches
from support.stack import wait_until
from tokenspool.producer.gateway.app import create_app
from tokenspool.producer.gateway.settings import GatewaySettings

# The victim's model, which the intruder may not use, and one that both may.
PRIVATE, SHARED = "victims-model", "m"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
UPLOAD = {"data": {"purpose": "batch"}, "files": {"file": ("a.jsonl", b"{}\n")}}
QUESTION = {"name": "q", "type": "predicate", "instructions": "Is it?"}

OPEN = {"GET /", "GET /fleet", "GET /page/{name}", "GET /health", "HEAD /health"}


def on_model(**body):
    return [
        {"json": {"model": "{model}", **body}},
        {"json": {"model": SHARED, "tenant": "victim", **body}},
    ]


def on_history():
    reference = [{"type": "item_reference", "id": "{item}"}]
    return [
        *on_model(input="Hi"),
        {"json": {"model": SHARED, "input": "Hi", "previous_response_id": "{response}"}},
        {"json": {"model": SHARED, "input": reference}},
    ]


def at(*paths):
    return [{"url": path} for path in paths]


def on_job(suffix=""):
    return at(*(f"/jobs/{{{each}}}{suffix}" for each in ("job", "stored", "failed", "background")))


def filtered(path, *queries):
    return at(*(f"{path}?{query}" for query in ("tenant=victim", "group={group}", *queries)))


# For each route, the ways in which a request can name something of the victim's.
ATTEMPTS = {
    "GET /openapi.json": [{}],
    "GET /metrics": [{}],
    "GET /queues": [{}],
    "GET /fleet/state": [{}],
    "GET /usage": at("/usage", "/usage?tenant=victim", "/usage?model={model}"),
    "GET /jobs": filtered("/jobs", "", "state=failed", "model={model}"),
    "DELETE /jobs": filtered("/jobs", "group={batch}", f"model={SHARED}", "state=running"),
    "POST /jobs/retry": filtered("/jobs/retry", ""),
    "POST /jobs": [
        *on_model(prompt="Hi"),
        *({"json": {"model": SHARED, "prompt": "Hi", "id": id}} for id in ("{job}", "{stored}")),
    ],
    "GET /jobs/{id}": on_job(),
    "DELETE /jobs/{id}": on_job(),
    "POST /jobs/{id}/retry": on_job("/retry"),
    "GET /jobs/{id}/events": [*on_job("/events"), *at("/jobs/{failed}/events?token={token}")],
    "GET /v1/models": [{}],
    "GET /v1/models/{name:path}": at("/v1/models/{model}"),
    "POST /v1/chat/completions": [*on_model(**CHAT), *on_model(**CHAT, stream=True)],
    "POST /v1/completions": on_model(prompt="Hi"),
    "POST /v1/decisions": on_model(input="Hi", questions=[QUESTION]),
    "POST /v1/embeddings": on_model(input="Hi"),
    "POST /v1/rerank": on_model(query="Hi", documents=["Ho"]),
    "POST /v1/messages": on_model(**CHAT),
    "POST /v1/messages/count_tokens": on_model(messages=CHAT["messages"]),
    "POST /tokenize": on_model(prompt="Hi")[:1],  # These two take no submit options.
    "POST /detokenize": on_model(tokens=[1])[:1],
    "POST /v1/responses": [*on_history(), *on_model(input="Hi", background=True)],
    "POST /v1/responses/input_tokens": on_history(),
    "GET /v1/responses/{id}": at(
        "/v1/responses/{response}", "/v1/responses/{background}?stream=true"
    ),
    "DELETE /v1/responses/{id}": at("/v1/responses/{response}", "/v1/responses/{background}"),
    "POST /v1/responses/{id}/cancel": at("/v1/responses/{background}/cancel"),
    "GET /v1/responses/{id}/input_items": at("/v1/responses/{response}/input_items"),
    "POST /v1/files": [UPLOAD],
    "GET /v1/files": at("/v1/files?purpose=batch_output", "/v1/files?order=asc"),
    "GET /v1/files/{id}": at("/v1/files/{file}", "/v1/files/{output}"),
    "GET /v1/files/{id}/content": at("/v1/files/{file}/content", "/v1/files/{output}/content"),
    "DELETE /v1/files/{id}": at("/v1/files/{file}", "/v1/files/{output}"),
    "POST /v1/batches": [{"json": {"input_file_id": "{file}", "endpoint": "/v1/completions"}}],
    "GET /v1/batches": [{}],
    "GET /v1/batches/{id}": at("/v1/batches/{batch}"),
    "POST /v1/batches/{id}/cancel": at("/v1/batches/{batch}/cancel"),
}
# These make something of the intruder's own, so they come last, and their answers differ each time.
MAKING = ("POST /v1/files", "POST /jobs")


def test_every_route_is_walked():
    app = create_app(MagicMock(), MagicMock(), MagicMock(), GatewaySettings())._app
    routes = {f"{m} {each.path}" for each in iter_route_contexts(app.routes) for m in each.methods}
    assert routes == OPEN | ATTEMPTS.keys()


def furnish(victim):
    """One of everything, some finished and some not. Returns their names."""

    def post(path, **options):
        return victim.post(path, **options).raise_for_status().json()

    def batch_of(prompt):
        content = batches.jsonl([batches.line("a", model=SHARED, prompt=prompt)])
        file = post("/v1/files", data={"purpose": "batch"}, files={"file": ("f", content)})
        return post(
            "/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/completions"}
        )

    job = {"model": SHARED, "group": "victims-group"}
    events = post("/jobs", json=job | {"id": "victims-job", "prompt": "mute"})["events"]
    post("/jobs", json=job | {"id": "victims-failure", "prompt": "fail"})
    response = post("/v1/responses", json={"model": PRIVATE, "input": "Hi"})
    background = post("/v1/responses", json={"model": "idle", "input": "Hi", "background": True})
    ended, running = batch_of("Hi"), batch_of("mute")
    output = wait_until(lambda: victim.get(f"/v1/batches/{ended['id']}").json()["output_file_id"])
    wait_until(lambda: len(victim.get("/jobs?state=running").json()["jobs"]) == 2)
    return {
        "model": PRIVATE,
        "group": "victims-group",
        "job": "victims-job",
        "stored": "@victim:victims-job",
        "failed": "victims-failure",
        "token": events.partition("token=")[2],
        "response": response["id"],
        "item": response["output"][0]["id"],
        "background": background["id"],
        "file": running["input_file_id"],
        "output": output,
        "batch": running["id"],
    }


def attempt(http, route, options, names):
    """The status and the body, with the names that the request itself held taken out."""
    used = set()

    def filled(value):
        if isinstance(value, dict):
            return {key: filled(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(filled, value)]
        if not isinstance(value, str):
            return value
        used.update(re.findall(r"\{(\w+)\}", value))
        return value.format_map(names)

    method, url = route.split()
    answer = http.request(method, **{"url": url} | filled(options))
    text = unquote(answer.text)
    for name in used:
        text = text.replace(names[name], name)
    return answer.status_code, text


def belongings(victim, names):
    paths = ["/jobs", "/usage", "/v1/files", "/v1/batches", f"/jobs/{names['failed']}"]
    paths += [f"/v1/responses/{names[each]}" for each in ("response", "background")]
    return [re.sub(r'"age":[\d.]+', "", victim.get(path).raise_for_status().text) for path in paths]


def test_no_other_key_reads_changes_or_learns_of_anything(
    cli, add_key, caller, start_worker, start_gateway
):
    start_worker(SHARED)
    start_worker(PRIVATE)
    gateway = start_gateway(expect_model="idle")
    victim = caller(gateway, add_key("victim"))
    intruder = caller(gateway, add_key("intruder", "--model", SHARED))
    revoked = caller(gateway, key := add_key("victim"))
    assert revoked.get("/jobs").status_code == 200
    [id] = [
        each["id"]
        for each in cli("keys", "list", "--json").lines
        if hashlib.sha256(key.encode()).hexdigest().startswith(each["id"])
    ]
    cli("keys", "revoke", "victim", "--id", id)
    names = furnish(victim)
    # The same shapes, naming nothing.
    nothing = {
        name: re.sub("[0-9]", "0", each).replace("victims", "nobodys")
        for name, each in names.items()
    }
    before = belongings(victim, names)

    for route in sorted(ATTEMPTS, key=MAKING.__contains__):
        for options in ATTEMPTS[route]:
            for http in (revoked, caller(gateway, None), caller(gateway, key[:-1] + "x")):
                assert attempt(http, route, options, names)[0] == 401, (route, options)
            status, text = attempt(intruder, route, options, names)
            assert not any(name in text for name in ("victim", *names.values())), (route, text)
            if route in MAKING:
                assert status == attempt(intruder, route, options, nothing)[0], (route, options)
            else:
                assert (status, text) == attempt(intruder, route, options, nothing), (
                    route,
                    options,
                )
            if "tenant=victim" in options.get("url", "") or "tenant" in options.get("json", ()):
                assert status == 403, (route, options, text)
            elif "{id}" in route:
                assert status == 404, (route, options, text)

    assert belongings(victim, names) == before
    assert [each["queued"] for each in intruder.get("/queues").json()["queues"]] == [None]
    assert intruder.get("/usage?model=victims-model").json() == {"usage": []}
    # The walk would have found these, with the right key.
    for route in (each for each in ATTEMPTS if each.startswith("GET") and "{id}" in each):
        if not route.endswith("events"):
            assert attempt(victim, route, ATTEMPTS[route][0], names)[0] == 200, route


def test_an_admin_sees_every_tenant_s_work(add_key, caller, start_worker, start_gateway):
    start_worker(SHARED)
    start_worker(PRIVATE)
    gateway = start_gateway(expect_model="idle", api_key="sesame")
    names = furnish(caller(gateway, add_key("victim")))
    for admin in (caller(gateway, "sesame"), caller(gateway, add_key("ops", "--admin"))):
        assert admin.get(f"/jobs/{names['stored']}").json()["status"] == "running"
        assert len(admin.get("/jobs?tenant=victim").json()["jobs"]) == 4
        for path in ("files/{output}/content", "batches/{batch}", "responses/{response}"):
            assert admin.get(f"/v1/{path}".format_map(names)).status_code == 200
        assert "tokenspool_queued_jobs" in admin.get("/metrics").text
