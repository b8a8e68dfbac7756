import json
import os
import sys
from dataclasses import dataclass

import pytest

from support import standin
from support.stack import Stack, Worker
from tokenspool.__main__ import main


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("TOKENSPOOL_")]:
        monkeypatch.delenv(name)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tokenspool", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return Outcome(exit.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def run_tiny(cli, tiny_stack):
    """`tokenspool run`, on the shared worker."""
    fleet = "--redis", tiny_stack.url, "--model", tiny_stack.model
    return lambda *arguments: cli("run", *fleet, *arguments)


@pytest.fixture(scope="session")
def fast_stack(tmp_path_factory):
    """A real worker whose engine has no model, so that each job's text is known beforehand."""
    folder = tmp_path_factory.mktemp("fast")
    with Stack(folder, "fast", command=standin.COMMAND, max_jobs=256, step_seconds=0.002) as stack:
        yield stack


@pytest.fixture
def start_worker():
    """Starts a worker like that of `fast_stack` on a Redis of the test's own."""
    workers = []

    def start(server, **settings):
        workers.append(Worker(server, "fast", command=standin.COMMAND, **settings))
        return workers[-1]

    yield start
    for worker in workers:
        worker.stop()
