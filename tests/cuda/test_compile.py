"""Every kernel, compiled in bfloat16 for Ampere and Hopper as the engine would launch it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNELS = {"_add_rms_norm", "_gate", "_rotate_and_store", "_matmul", "_attend", "_merge"}
KERNELS |= {"_look_up", "_parameters", "_process", "_sample", "_record", "_score"}
SHARED_BYTES = 99 * 1024  # The least of any GPU that we run on: the A10, the L4, the RTX cards.


def build_for(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.offline", capability]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def builds():
    with ThreadPoolExecutor() as pool:
        return dict(zip(["sm_80", "sm_90"], pool.map(build_for, ["80", "90"]), strict=True))


@pytest.fixture(params=["sm_80", "sm_90"])
def build(builds, request):
    return builds[request.param]


def test_every_kernel_compiles_and_fits_in_shared_memory(build):
    assert {kernel["name"] for kernel in build["kernels"]} == KERNELS
    assert [kernel for kernel in build["kernels"] if kernel["shared"] > SHARED_BYTES] == []


def test_matmuls_and_attention_use_the_matrix_units(build):
    for kernel in build["kernels"]:
        assert kernel["matrix_units"] == (kernel["name"] in {"_matmul", "_attend"})


def test_each_family_compiles_at_its_real_sizes(build):
    own = {"_choose", "_sort", "_grouped_matmul", "_mix"}
    own |= {"_convolve", "_delta_rule", "_sigmoid_gate"}
    assert {kernel["name"] for kernel in build["families"]} - KERNELS == own
    for kernel in build["families"]:
        assert kernel["shared"] <= SHARED_BYTES
        assert kernel["matrix_units"] == kernel["name"].endswith(("_matmul", "_attend"))


def test_each_quantised_format_compiles_for_dense_layers_and_experts(build):
    assert sorted(kernel["name"] for kernel in build["quantised"]) == [
        *["_grouped_matmul"] * 6,  # Three formats, in the tiles for few rows and for many.
        *["_matmul"] * 6,
    ]
    for kernel in build["quantised"]:
        assert kernel["matrix_units"]
        assert kernel["shared"] <= SHARED_BYTES


def test_float32_is_never_rounded_to_tf32(build):
    assert {kernel["name"] for kernel in build["float32"]} >= {"_matmul", "_attend"}
    for kernel in build["float32"]:
        assert not kernel["matrix_units"]
        assert kernel["shared"] <= SHARED_BYTES


def test_once_the_engine_has_started_no_step_compiles_or_captures_anything(build):
    assert build["compiled_late"] == []
    for steps, replayed in build["steps"]:
        assert steps == replayed > 20


def test_every_tile_that_tuning_may_choose_compiles(build):
    assert len(build["tiles"]) >= 6
    assert all(kernel["matrix_units"] for kernel in build["tiles"])
