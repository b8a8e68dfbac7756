"""Which device, dtype and kernels a worker takes, and which machines it refuses."""

from types import SimpleNamespace

import pytest
import torch

from support.checkpoints import random_model
from support.families import FAMILIES
from tests.cuda.requests import outcomes
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.operations import OPERATIONS, read_choices
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.engine.interface import Request
from tokenspool.worker.kernels.choose import KernelOptions, choose_device, choose_kernels
from tokenspool.worker.loading.native import load_native
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def test_a_driver_that_is_too_old_is_refused_and_not_taken_for_no_gpu(monkeypatch):
    def start_cuda():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", start_cuda)
    with pytest.raises(SetupError, match=r"too old .*update the NVIDIA driver.*--device cpu"):
        choose_device("auto")
    assert choose_device("cpu") == CPU


def test_a_t4_is_refused_unless_it_is_given_the_librarys_kernels(monkeypatch):
    t4 = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: t4)
    with pytest.raises(SetupError, match=r"Tesla T4 has 7.5; use --engine vllm, or --kernels"):
        choose_kernels(KernelOptions(), GPU, torch.float16)
    kernels = choose_kernels(KernelOptions(kernels="all=library"), GPU, torch.float16)
    assert (kernels.name, kernels.activations) == ("library", torch.float16)


def test_a_gemma_saved_in_float16_never_computes_in_it(tmp_path):
    peer = random_model("gemma3_text", vocab_size=64, **FAMILIES["gemma3_text"])
    peer.half().save_pretrained(tmp_path)
    checkpoint, options = open_checkpoint(str(tmp_path)), KernelOptions(kernels="all=library")
    wide = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    assert load_model(checkpoint, options).kernels.activations == wide
    with pytest.raises(SetupError, match="overflows in float16; use --dtype bfloat16 or float32"):
        load_model(checkpoint, options._replace(dtype="float16"))


def test_all_stands_for_the_operations_that_are_not_named():
    assert read_choices(" norm = own,all=library,") == dict.fromkeys(OPERATIONS, "library") | {
        "norm": "own"
    }
    assert read_choices("") == {}


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ("atention=library", "no operation is named 'atention'; there are .*attention"),
        ("attention", "must be attention=own or attention=library"),
        ("norm=own,norm=library", "cannot be both"),
    ],
)
def test_a_slip_in_the_choice_is_refused_before_anything_is_loaded(kernels, message):
    with pytest.raises(SetupError, match=message):
        EngineSettings.read({"kernels": kernels})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "all=library", "exact": True}, "--exact rules out --kernels matmul=library"),
        ({"kernels": "norm=library"}, "only all=own or all=library"),
        ({"kernels": "all=own", "backend": "reference"}, "does not apply"),
    ],
)
def test_so_is_a_choice_that_cannot_be_met(options, message):
    with pytest.raises(SetupError, match=message):
        choose_kernels(KernelOptions(**options), CPU, torch.float32)


@pytest.mark.parametrize("eager", [False, True])
def test_an_eager_engine_replays_nothing(tiny_folder, eager):
    engine, *_ = load_native(
        "tiny", tiny_folder, EngineSettings(device="cpu", eager=eager), None, None
    )
    outcomes(engine.core, [Request([1, 2], 9)])
    assert (engine.core.runner.replayed_steps == 0) == eager
