"""What bounds an engine: its container's cores and memory, and the context."""

import os

import pytest

from support.checkpoints import tiny_model
from support.driving import assignment, drain, result_of, unpack
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker import resources
from tokenspool.worker.engine.native.limits import choose_limits
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.loading import load_text_engine
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model

MIB = 2**20

# Each is /proc/self/cgroup, and the files under /sys/fs/cgroup. All allow 2.5 cores and 64 MiB.
CONTAINERS = {
    "version 2": ("0::/", {"cpu.max": "250000 100000", "memory.max": 64 * MIB}),
    "version 2, limited by a parent": (
        "0::/pod/worker",
        {
            "pod/cpu.max": "125000 50000",
            "pod/memory.max": 64 * MIB,
            "pod/worker/cpu.max": "max 100000",
            "pod/worker/memory.max": "max",
        },
    ),
    "version 1, told the host's path": (
        "5:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n2:cpuset:/\n0::/",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 250000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 64 * MIB,
        },
    ),
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty file system, on a host with 64 cores."""
    monkeypatch.setattr(resources, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return tmp_path


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_threads_and_the_cache_are_sized_from_the_cgroup(tiny_folder, request, container):
    model = load_model(open_checkpoint(str(tiny_folder)), KernelOptions("cpu", "float32", "c"))
    root, (groups, files) = request.getfixturevalue("root"), CONTAINERS[container]
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in {"proc/self/cgroup": groups, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    assert resources.usable_cores() == 2
    page_bytes = 16 * 2 * 2 * 2 * 16 * 4  # Tokens, layers, K and V, heads, their size, float32.
    assert choose_limits(model).pages * page_bytes == 64 * MIB / 4


def test_with_no_cgroup_they_are_sized_from_the_host(root):
    assert resources.usable_cores() == 64
    assert resources.usable_memory() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_context_shortens_the_longest_sequence(tiny_folder):
    engine = load_text_engine(str(tiny_folder), "tiny", EngineSettings(context=40, device="cpu"))
    job = {"prompt_token_ids": [50] * 30, "ignore_eos": True}
    assert engine.profile.context == 40
    assert result_of(engine, **job).completion_tokens == 10
    assert result_of(engine, prompt_token_ids=[50] * 41).error.code == "prompt_too_long"

    # A job that is taken over from a worker with a longer context keeps all that it had.
    engine.start(assignment("resumed", job, token_ids=[60] * 25, first_token=0.6))
    assert unpack(drain(engine)["resumed"]) == [
        {"finish_reason": "length", "completion_tokens": 25}
    ]


@pytest.mark.parametrize("model_type", ["llama", "phi"])
def test_a_context_longer_than_the_models_is_refused(tmp_path, model_type):
    checkpoint = open_checkpoint(str(tiny_model(tmp_path, model_type)))
    with pytest.raises(SetupError, match=r"^--context 2049 is more than this model's 2048 tokens"):
        load_model(checkpoint, KernelOptions("cpu"), context=2049)
