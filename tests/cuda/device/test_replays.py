"""A CUDA graph repeats a step's launches with the pointers and scalars that it saw at its capture.

So does the stand-in here. Whatever a step reads from the host, or expects to find in a temporary
buffer, then shows as another result.
"""

import math
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.adapters import adapt
from tests.cuda.device.launches import Launch
from tests.cuda.device.models import VOCABULARY, decoder_in, write_model
from tests.cuda.requests import mixed_requests, outcomes
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.device.capture import capture_all
from tokenspool.worker.engine.native.step import Limits

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has real graphs")
LIMITS = Limits(max_jobs=2, step_tokens=8, logit_rows=8, pages=4, states=6)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions, self.temporaries = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        results = result if isinstance(result, tuple | list) else [result]
        inputs = [each for each in (*arguments, *keywords.values()) if torch.is_tensor(each)]
        known = {each.untyped_storage().data_ptr() for each in inputs}
        if operator._schema.is_mutable:
            self.actions.append(lambda: operator(*arguments, **keywords))
        elif new := [r for r in results if r.untyped_storage().data_ptr() not in known]:
            self.temporaries += new
            if "empty" not in operator.name():
                self.actions.append(lambda: _into(new, operator(*arguments, **keywords)))
        return result

    def replay(self):
        for each in self.temporaries:
            each.fill_(math.nan if each.is_floating_point() else 101)
        for action in self.actions:
            action()


def _into(buffers, result):
    for buffer, each in zip(
        buffers, result if isinstance(result, tuple) else [result], strict=True
    ):
        buffer.copy_(each)


class RecordedGraphs:
    def __init__(self, launches):
        self._launches, self.recordings = launches, []

    def capture(self, step):
        step()
        with self._recording() as recording:
            step()
        self.recordings.append(recording)
        return recording.replay

    @contextmanager
    def _recording(self):
        with Recording() as recording:
            self._launches.handle = lambda launch: recording.actions.append(launch.run)
            try:
                yield recording
            finally:
                self._launches.handle = Launch.run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model("hybrid", tmp_path_factory.mktemp("hybrid"))


@pytest.fixture
def model(folder, kernels_for, half):
    return decoder_in(folder, kernels_for(half))


def requests():
    """Penalties, a mask and a scored prompt, which start and end in different steps."""
    mixed = mixed_requests(VOCABULARY)
    return [mixed[i]._replace(prompt=[7, i, 3], max_tokens=2 + i % 2) for i in (4, 5, 8)]


def plain_outcomes(model):
    engine = EngineCore(model, LIMITS, overlap=True, buckets=[2, 8])
    engine.runner.replaying = False
    return outcomes(engine, requests())


def started(model, graphs):
    model.kernels.graphs = graphs
    engine = EngineCore(model, LIMITS, overlap=True, buckets=[2, 8])
    capture_all(engine.runner)
    return engine


@pytest.mark.parametrize(
    "library", [set(), {"lookup", "matmul", "gate", "norm", "rope", "routing"}]
)
def test_replayed_launches_give_the_plain_steps_results(model, launches, monkeypatch, library):
    model.kernels.use_library(library)
    assert model.kernels.capturable
    expected, graphs = plain_outcomes(model), RecordedGraphs(launches)
    engine = started(model, graphs)
    for half in "forward", "logits":
        monkeypatch.setattr(model, half, None)
    assert outcomes(engine, requests()) == expected
    assert engine.runner.replayed_steps == engine.runner.steps > 3
    assert all(fault is None for *_, fault in expected)
    assert all(each.temporaries for each in graphs.recordings)


def test_one_graph_serves_any_adapters_even_those_that_are_loaded_later(
    kernels_for, half, launches, tmp_path
):
    base = write_model("gemma", tmp_path)
    adapt(tmp_path / "plain", tmp_path / "lora", target_modules="all-linear")
    model, some = decoder_in(base, kernels_for(half), tmp_path / "lora"), requests()[::2]
    plain = EngineCore(model, LIMITS, overlap=True, buckets=[])
    expected, table = outcomes(plain, some, [1, 0]), model.adapters.table
    factors = table.factors[1]
    table.put(1, {})
    engine = started(model, RecordedGraphs(launches))
    assert outcomes(engine, some[:1], [1]) != expected[:1]
    table.put(1, factors)
    assert outcomes(engine, some, [1, 0]) == expected
    assert engine.runner.replayed_steps == engine.runner.steps


def test_a_step_that_cannot_be_captured_runs_plainly(model, launches, monkeypatch, caplog):
    expected = outcomes(EngineCore(model, LIMITS, overlap=True, buckets=[]), requests())
    sample = model.kernels.sample
    monkeypatch.setattr(
        model.kernels, "sample", lambda x, *rest: [x[0, 0].item(), sample(x, *rest)]
    )
    assert outcomes(started(model, RecordedGraphs(launches)), requests()) == expected
    assert "cannot be captured: operation not permitted" in caplog.text


def test_so_does_one_whose_replay_is_wrong(model, launches, caplog):
    class Forgetful(RecordedGraphs):
        def capture(self, step):
            replay = super().capture(step)
            actions = self.recordings[-1].actions
            actions[:] = [each for each in actions if _name(each) != "_rotate_and_store"]
            return replay

    expected = outcomes(EngineCore(model, LIMITS, overlap=True, buckets=[]), requests())
    assert outcomes(started(model, Forgetful(launches)), requests()) == expected
    assert "a replayed CUDA graph gives other results" in caplog.text


def _name(action):
    return getattr(getattr(action, "__self__", None), "name", None)
