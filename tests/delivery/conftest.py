import contextlib

import pytest

from support import standin
from support.stack import SHORT_LEASE, Worker


@pytest.fixture
def start_worker(server):
    """Starts real workers for the model "m" whose engine is the stand-in, which needs no torch
    and can be told to crash. Each step takes 10 ms."""
    with contextlib.ExitStack() as workers:

        def start(model="m", on=server, **settings):
            settings.setdefault("step_seconds", 0.01)
            settings.setdefault("lease", SHORT_LEASE)
            return workers.enter_context(Worker(on, model, command=standin.COMMAND, **settings))

        yield start
