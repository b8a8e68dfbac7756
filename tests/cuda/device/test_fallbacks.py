"""A worker whose kernel cannot be compiled, or is wrong, serves all the same."""

import pytest
import torch
import triton

from support.adapters import adapt
from tests.cuda.device.models import assert_gives_transformers_numbers, write_model
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.operations import OPERATIONS
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

KERNEL_OF = {
    "lookup": "_look_up",
    "matmul": "_matmul",
    "gate": "_gate",
    "norm": "_add_rms_norm",
    "rope": "_rotate_and_store",
    "attention": "_attend",
    "recurrence": "_delta_rule",
    "routing": "_sort",
    "experts": "_grouped_matmul",
    "penalties": "_process",
    "sampling": "_sample",
    "logprobs": "_score",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model("hybrid", tmp_path_factory.mktemp("hybrid"))


@pytest.fixture
def load(folder, device, launches):
    def load(**options):
        options = KernelOptions(str(device), "float32", "triton", eager=True, **options)
        return load_model(open_checkpoint(str(folder)), options)

    return load


def with_a_bad_argument(name):
    """Triton itself then fails, as it compiles the kernel or interprets it."""

    def handle(launch):
        if launch.name != name:
            return launch.run()
        numbers = [3.5 if isinstance(each, torch.Tensor) else each for each in launch.arguments]
        return launch.kernel.run(*numbers, grid=launch.grid, warmup=False)

    return handle


@pytest.mark.parametrize("kernels", [None, "all=own", "all=library", "all=library, norm=own"])
def test_sound_kernels_give_transformers_numbers(load, folder, launches, caplog, kernels):
    model = load(kernels=kernels)
    launched = launches.binaries_of(lambda: assert_gives_transformers_numbers(model, folder))
    expected = {"all=library": set(), "all=library, norm=own": {"_add_rms_norm"}}
    everything = {*KERNEL_OF.values()}
    assert everything & {name for name, *_ in launched} == expected.get(kernels, everything)
    assert "falls back" not in caplog.text


@pytest.mark.parametrize(
    ("operation", "compiles"),
    [
        *((each, True) for each in OPERATIONS if each != "lora"),
        ("attention", False),
        ("experts", False),
    ],
)
def test_a_broken_operation_alone_falls_back(load, folder, launches, caplog, operation, compiles):
    name = KERNEL_OF[operation]
    launches.handle = with_a_bad_argument(name)
    if compiles:
        launches.drop(lambda launch: launch.name == name)
    model = load()
    assert model.kernels.library == {operation}
    [record] = [each for each in caplog.records if each.name.startswith("tokenspool")]
    assert record.message.startswith(f"{operation} falls back")
    assert f"triton {triton.__version__}" in record.message
    assert "The cost: " in record.message
    assert compiles or (f"the kernel {name} cannot run" in record.message and record.exc_info)
    assert_gives_transformers_numbers(model, folder)


def test_so_do_adapters(device, launches, caplog, tmp_path):
    write_model("gemma", tmp_path)
    peer = adapt(
        tmp_path / "plain", folder := tmp_path / "own" / "lora", target_modules="all-linear"
    )
    peer.merge_and_unload().save_pretrained(tmp_path / "own" / "plain")
    launches.drop(lambda launch: launch.name == "_shrink")
    options = KernelOptions(str(device), "float32", "triton", eager=True)
    model = load_model(open_checkpoint(str(folder)), options)
    assert (model.kernels.library, "lora falls back" in caplog.text) == ({"lora"}, True)
    assert_gives_transformers_numbers(model, folder)


def test_two_that_fail_one_check_both_fall_back(load, folder, launches):
    launches.drop(lambda launch: launch.name in ("_attend", "_rotate_and_store"))
    model = load()
    assert (model.kernels.library, model.kernels.buckets(64)) == ({"attention", "rope"}, [])
    assert_gives_transformers_numbers(model, folder)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"exact": True}, "only without --exact"), ({"kernels": "norm=own"}, "--kernels rules out")],
)
def test_a_fallback_that_was_ruled_out_is_a_refusal(load, launches, options, advice):
    launches.handle = with_a_bad_argument("_add_rms_norm")
    with pytest.raises(SetupError, match=f"_add_rms_norm cannot run: .*torch .*{advice}"):
        load(**options)


def test_exact_takes_a_fallback_that_keeps_the_bits(load, launches):
    launches.drop(lambda launch: launch.name == "_look_up")
    assert load(exact=True).kernels.library == {"lookup"}
