"""Fixtures that all suites share. Imports wait until a fixture is used, so that the engine's
tests also run on a host that has no redis package."""

import os

import pytest

# Several tests run at once, and threads that spin while they wait would only slow each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each file stays on one runner. So do the folders that share the stacks below, or every runner
    would start its own, and the one whose files share their planners."""
    groups = dict.fromkeys(("gateway", "apis", "producer"), "stacks") | {"replies": "replies"}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path.parent.name, item.path.stem)))


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory):
    """`serve --model` would keep its data among the developer's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture
def server(tmp_path):
    """An empty Redis of this test's own."""
    from support.stack import RedisServer

    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from support.checkpoints import tiny_model

    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_stack(tmp_path_factory, tiny_folder):
    """Serves random weights as `tiny`. It is shared: use fresh ids, and break nothing."""
    from support.stack import Stack

    with Stack(tmp_path_factory.mktemp("stack"), tiny_folder, name="tiny", threads=1) as stack:
        yield stack


@pytest.fixture(scope="session")
def smol_stack(tmp_path_factory):
    """Serves SmolLM2 in float32, so that transformers is an exact oracle. Shared too."""
    from support.checkpoints import SMOL
    from support.stack import Stack

    with Stack(tmp_path_factory.mktemp("stack"), SMOL, dtype="float32", threads=1) as stack:
        yield stack


@pytest.fixture(scope="session")
def seeing_stack(tmp_path_factory):
    """Serves `seeing`, a random Qwen3-VL, with the adapters in `adapters`. Shared too.

    `peer` is the model as transformers runs it, and `adapted` is that with the adapter `team:a`.
    """
    from transformers import AutoModelForImageTextToText

    from support.adapters import adapt
    from support.seeing import seeing_model
    from support.stack import Stack

    folder = tmp_path_factory.mktemp("seeing")
    base, adapters = folder / "base", folder / "adapters"
    peer = seeing_model(base, "qwen3_vl")
    adapted = adapt(
        base, adapters / "team:a", AutoModelForImageTextToText, target_modules=["v_proj"]
    )
    with Stack(folder, base, name="seeing", threads=1, lora_dir=adapters) as stack:
        stack.peer, stack.adapted, stack.adapters = peer, peer._replace(model=adapted), adapters
        yield stack


@pytest.fixture(scope="module")
def workerless(tmp_path_factory):
    """A gateway that expects the model `m`. Its `server` has no worker, so jobs stay queued."""
    from support.gateway import Gateway
    from support.stack import RedisServer

    folder = tmp_path_factory.mktemp("workerless")
    with (
        RedisServer(folder) as server,
        Gateway(folder, redis=server.url, expect_model="m") as gateway,
    ):
        gateway.server = server
        yield gateway
