import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.gateway import Gateway
from tests.delivery.conftest import start_worker  # noqa: F401
from tests.producer.conftest import cli as plain_cli  # noqa: F401
from tokenspool import Client


@pytest.fixture
def cli(plain_cli, server, monkeypatch):  # noqa: F811
    """The command, on this test's Redis."""
    monkeypatch.setenv("TOKENSPOOL_REDIS", server.url)
    return plain_cli


@pytest.fixture
def client(server):
    with Client(server.url, "m") as client:
        yield client


@pytest.fixture
def start_gateway(server):
    with contextlib.ExitStack() as gateways:

        def start(**settings):
            settings = {"redis": server.url, "expect_model": "m"} | settings
            return gateways.enter_context(Gateway(server.folder, **settings))

        yield start


@pytest.fixture
def add_key(cli):
    """Returns the secret. It runs in a thread, since Playwright keeps an event loop in this one."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda *flags: thread.submit(cli, "keys", "add", *flags).result().stdout.strip()


@pytest.fixture
def caller():
    """Makes an HTTP client of a gateway, with a key."""
    with contextlib.ExitStack() as clients:

        def make(gateway, key):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            # Its default would load every root certificate, for each of dozens of clients.
            options = {"timeout": 120, "trust_env": False, "verify": False}
            return clients.enter_context(
                httpx.Client(base_url=gateway.url, headers=headers, **options)
            )

        yield make
