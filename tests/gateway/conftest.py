import pytest

from support import standin
from support.gateway import Gateway
from support.replies import family_model
from support.stack import Stack


@pytest.fixture(scope="session")
def smol(smol_stack, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), redis=smol_stack.url) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def tiny(tiny_stack, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), redis=tiny_stack.url) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """Serves `thinker`: random weights, and a chat template that opens the thinking."""
    folder = tmp_path_factory.mktemp("thinker")
    with (
        Stack(folder, family_model(folder / "model", "xml"), name="thinker", threads=1) as stack,
        Gateway(folder, redis=stack.url) as gateway,
    ):
        gateway.redis_url = stack.url
        yield gateway


@pytest.fixture(scope="session")
def standin_stack(tmp_path_factory):
    """Serves `standin`, which has no model. Its job with the prompt "mute" never ends."""
    folder = tmp_path_factory.mktemp("stack")
    with Stack(folder, "standin", command=standin.COMMAND, step_seconds=0.005) as stack:
        yield stack


@pytest.fixture(scope="session")
def gateway(standin_stack, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), redis=standin_stack.url) as gateway:
        yield gateway
