import pytest

from support.checkpoints import GRANITE
from support.gateway import Gateway
from support.stack import Stack


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """Serves Granite's real weights as `m`. It is the smallest model that makes real calls."""
    with Stack(tmp_path_factory.mktemp("stack"), GRANITE, name="m", threads=1) as stack:
        yield stack


@pytest.fixture(scope="session")
def granite(stack):
    with Gateway(stack.server.folder, redis=stack.url) as gateway:
        yield gateway
