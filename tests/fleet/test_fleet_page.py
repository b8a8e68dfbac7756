"""The page at /fleet, in headless Chromium."""

from playwright.sync_api import expect

from support.stack import wait_until
from tests.gateway.page import *  # noqa: F403
from tests.gateway.page import button, on_both

MARKUP = '<img src=x onerror="throw 1">/?#' + "x" * 200


def row(page, table, text):
    return page.get_by_label(table, exact=True).locator("tbody tr").filter(has_text=text)


@on_both
def test_an_admin_sees_the_fleet_and_retries_and_cancels(
    page, status, add_key, client, server, start_gateway, start_worker, tmp_path
):
    (cause := tmp_path / "cause").touch()
    worker, gateway = start_worker(), start_gateway(api_key="sesame")
    add_key("acme", "--max-jobs", 9)
    failed = client.submit({"prompt": f"fail while {cause}"}, id=MARKUP)
    endless = client.submit({"prompt": "Hi", "max_tokens": 10**6}, id="endless")
    waiting = client.submit({"prompt": "Hi"}, model="<i>idle</i>", tenant="acme")
    list(client.map([{"prompt": "fail"}], tenant="released"))

    page.goto(f"{gateway.url}/fleet")
    status.to_have_text("Type this gateway's API key.")
    page.get_by_label("API key").fill("sesame")
    expect(row(page, "Queues", "<i>idle</i>")).to_contain_text("1 normal")
    expect(row(page, "Tenants", "acme")).to_contain_text("1 of 9")
    speed = row(page, "Workers", worker.presence().name).locator("[data-heading='Tokens a second']")
    wait_until(lambda: int(speed.text_content().replace(",", "")) > 0)
    expect(row(page, "Recent failures", MARKUP)).to_contain_text("engine_failed: <b>told</b>")
    expect(row(page, "Recent failures", "released").get_by_role("button")).to_have_count(0)
    expect(page.locator("#fleet").locator("img, b, i")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    cause.unlink()
    row(page, "Recent failures", MARKUP).get_by_role("button", name="Retry").click()
    status.to_have_text(f"{MARKUP} is queued again.")
    assert failed.result().finish_reason == "length"
    row(page, "Jobs", "endless").get_by_role("button", name="Cancel").click()
    assert endless.result().finish_reason == "cancelled"
    page.once("dialog", lambda dialog: dialog.dismiss())
    button(page, "Cancel all").click()
    assert waiting.status() == "queued"
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Cancel all").click()
    status.to_have_text("Jobs cancelled: 1.")

    server.stop()
    status.to_have_text("Redis is unavailable")


def test_a_tenant_sees_only_its_own_and_has_no_buttons(
    page, add_key, client, start_gateway, start_worker
):
    start_worker()
    gateway, key = start_gateway(), add_key("acme")
    for tenant in ("acme", "rival"):
        for prompt in ("fail", "mute"):
            client.submit({"prompt": prompt}, id=f"{tenant}-{prompt}", tenant=tenant)
    page.goto(f"{gateway.url}/fleet")
    page.get_by_label("API key").fill(key)
    expect(row(page, "Recent failures", "acme-fail")).to_be_visible()
    expect(row(page, "Jobs", "acme-mute")).to_be_visible()
    expect(page.get_by_role("button")).to_have_count(0)
    assert "rival" not in page.content()
