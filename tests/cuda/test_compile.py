"""Every kernel, compiled in bfloat16 as the engine would launch it, for GPUs that are not there.

These take the GPU with the least shared memory, and Hopper. `scripts/test-versions gpus` names all
five in GPUS, and then also compiles each tile for each quantised format and size of head.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNELS = {"_add_rms_norm", "_gate", "_rotate_and_store", "_matmul", "_attend", "_merge"}
KERNELS |= {"_look_up", "_parameters", "_process", "_sample", "_record", "_score"}
# The shared memory that one program may have, from the CUDA programming guide.
SHARED_KB = {"80": 163, "89": 99, "90": 227, "100": 227, "120": 99}
GPUS = os.environ.get("GPUS", "89 90").split()


def build_for(gpu):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.offline", gpu, *["--thorough"] * (len(GPUS) > 2)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"shared": SHARED_KB[gpu] * 1024}


@pytest.fixture(scope="module")
def builds():
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(GPUS, pool.map(build_for, GPUS), strict=True))


@pytest.fixture(params=GPUS, ids="sm_{}".format)
def build(builds, request):
    return builds[request.param]


def test_every_kernel_compiles_and_fits_in_shared_memory(build):
    assert {kernel["name"] for kernel in build["kernels"]} == KERNELS
    assert [kernel for kernel in build["kernels"] if kernel["shared"] > build["shared"]] == []


def test_matmuls_and_attention_use_the_matrix_units(build):
    for kernel in build["kernels"]:
        assert kernel["matrix_units"] == (kernel["name"] in {"_matmul", "_attend"})


def test_each_family_compiles_at_its_real_sizes(build):
    own = {"_choose", "_sort", "_grouped_matmul", "_mix"}
    own |= {"_convolve", "_delta_rule", "_sigmoid_gate", "_activate"}
    assert {kernel["name"] for kernel in build["families"]} - KERNELS == own
    for kernel in build["families"]:
        assert kernel["shared"] <= build["shared"]
        assert kernel["matrix_units"] == kernel["name"].endswith(("_matmul", "_attend"))


def test_adapters_compile_for_dense_layers_and_experts(build):
    assert {kernel["name"] for kernel in build["adapters"]} - KERNELS >= {"_shrink", "_expand"}
    assert all(kernel["shared"] <= build["shared"] for kernel in build["adapters"])


def test_an_encoder_compiles_at_its_real_sizes(build):
    own = {"_add_layer_norm", "_activate", "_attend_whole", "_pool"}
    assert {kernel["name"] for kernel in build["encoder"]} - KERNELS == own
    for kernel in build["encoder"]:
        assert kernel["shared"] <= build["shared"]
        assert kernel["matrix_units"] == (kernel["name"] in {"_matmul", "_attend_whole"})


def test_each_quantised_format_compiles_for_dense_layers_and_experts(build):
    few, many = (Counter(each["name"] for each in build[f"{n}_rows"]) for n in ("few", "many"))
    assert few == {"_matmul": 4, "_grouped_matmul": 4, "_add_parts": 1}
    assert many == {"_decode": 3, "_grouped_matmul": 3}
    for kernel in build["few_rows"] + build["many_rows"]:
        assert kernel["matrix_units"] == kernel["name"].endswith("_matmul")
        assert kernel["shared"] <= build["shared"]


def test_on_hopper_the_loops_for_few_rows_spend_at_most_four_instructions_on_a_weight(builds):
    loops = [each["per_weight"] for each in builds["90"]["few_rows"] if each["matrix_units"]]
    assert len(loops) == 8
    assert max(loops) <= 4


def test_a_kernel_that_cannot_compile_is_named_with_the_cause(build):
    cause = "ValueError: arange's range must be a power of 2"
    assert build["message"] == f"the kernel _broken cannot run: {cause}"


def test_float32_is_never_rounded_to_tf32(build):
    assert {kernel["name"] for kernel in build["float32"]} >= {"_matmul", "_attend"}
    for kernel in build["float32"]:
        assert not kernel["matrix_units"]
        assert kernel["shared"] <= build["shared"]


def test_once_the_engine_has_started_no_step_compiles_or_captures_anything(build):
    assert build["compiled_late"] == []
    for steps, replayed in build["steps"]:
        assert steps == replayed > 20


def test_every_tile_that_tuning_may_choose_compiles(build):
    """One that needs more shared memory than the card has is skipped there."""
    tiles = [each for each in build["tiles"] if each["matrix_units"]]
    assert Counter(each["name"] for each in tiles) >= Counter(_matmul=6, _attend=6)
