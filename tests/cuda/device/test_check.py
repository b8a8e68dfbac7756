"""Whatever the engine can launch, the check at start has compared with the reference."""

from functools import partial
from itertools import count

import pytest
import torch

from support.adapters import adapt
from tests.cuda.device.launches import Chooses
from tests.cuda.device.models import MODELS, decoder_in, write_model
from tests.cuda.requests import outcomes
from tests.matrices import quantised
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.engine.native.core import EngineCore
from tokenspool.worker.engine.native.step import Limits
from tokenspool.worker.kernels.check.matmuls import MatmulCheck
from tokenspool.worker.kernels.cuda import trial_steps
from tokenspool.worker.kernels.cuda.attention import work_list
from tokenspool.worker.kernels.cuda.linear import tiles
from tokenspool.worker.kernels.interface import KernelError
from tokenspool.worker.kernels.layers import Matmul, Routing
from tokenspool.worker.kernels.quantised import Format
from tokenspool.worker.models.trials import trials_of


def seeded(trial):
    torch.manual_seed(0)
    trial.run()


def every_step(model):
    """Each shape that a GPU captures, and then a step that is scored outside its graph."""
    engine = EngineCore(model, Limits(32, step_tokens=2048, logit_rows=1100, pages=4, states=2))
    for capture in engine.runner.captures():
        capture()
    outcomes(engine, [Request([1, 2, 3], 0, score_from=1, prompt_top=top) for top in (0, 1, 16)])


@pytest.mark.parametrize(("name", "exact"), [*((name, False) for name in MODELS), ("hybrid", True)])
def test_any_binary_that_the_engine_can_launch_fails_the_check_if_it_is_broken(
    kernels_for, device, half, launches, tmp_path, monkeypatch, name, exact
):
    # The same logic at sizes that the interpreter can bear.
    monkeypatch.setattr(tiles, "ROW_STEPS", (16, 32, 64))
    monkeypatch.setattr(tiles, "EXPERT_ROW_STEPS", (16, 32))
    monkeypatch.setattr(work_list, "EXACT_STRETCH", 64)
    monkeypatch.setattr(trial_steps, "CONTEXT", 16)
    folder, kernels = write_model(name, tmp_path), kernels_for(half, exact)
    adapters = [tmp_path / "lora"] * (name == "gpt_oss")
    for each in adapters:
        adapt(tmp_path / "plain", each, target_modules=["q_proj"])
    model = decoder_in(folder, kernels, *adapters)
    turns = count()
    kernels.tuner = Chooses(lambda options: options[next(turns) % len(options)])
    trials = trials_of(model, exact)
    checked_by = {b: t for t in trials for b in launches.binaries_of(partial(seeded, t))}
    kernels.tuner = None

    launched = launches.binaries_of(partial(every_step, model), run=False)
    assert len(launched) > 20
    assert launched - checked_by.keys() == set()
    for binary in launched:
        launches.drop(lambda launch, binary=binary: launch.binary == binary)
        with pytest.raises(KernelError):
            seeded(checked_by[binary])


@pytest.mark.parametrize("experts", [(), (2,)], ids=["dense", "experts"])
@pytest.mark.parametrize(
    "tile", [*tiles.TILES, tiles.LEAN, tiles.WIDE_LEAN, tiles.TALL_LEAN], ids=str
)
def test_a_tile_that_is_wrong_in_one_row_is_caught_at_whichever_size_it_won(
    kernels_for, device, half, launches, tile, experts
):
    kernels = kernels_for(half)
    matrix = quantised(Format.FP8, 32, False, *experts, 8, 32, device=device)
    matmul, steps = Matmul(32, kernels.pack(matrix, None)), tiles.row_steps(matrix)
    won_at = steps[sum(tile) % len(steps)]
    other = tiles.Tile(128, 32, 4, 2)
    winners = iter([tile if rows == won_at else other for rows in steps])
    kernels.tuner = Chooses(lambda _: next(winners))
    check = partial(MatmulCheck(kernels).linear, matmul)
    if experts:
        check = partial(MatmulCheck(kernels).grouped_linear, matmul, Routing(2, 1))
    check()
    kernels.tuner = None

    def spoil(launch):
        launch.run()
        if launch.options["num_stages"] == tile.stages:
            launch.arguments[-11].view(-1, 8)[-1] *= 1.2

    launches.handle = spoil
    with pytest.raises(KernelError, match="is off by"):
        check()
