"""The Triton back end on a CPU. Each test has a process of its own; conftest.py says why."""

import json
import subprocess
import sys

import pytest
import torch
import triton

from support import oracle
from support.stack import ROOT, clean_environment
from tokenspool.schemas.errors import SetupError
from tokenspool.worker.kernels.choose import KernelOptions, choose_kernels


def interpreted(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=ROOT,
        env=clean_environment(TRITON_INTERPRET="1"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the GPU itself")
def test_the_device_tests_pass_in_the_interpreter():
    assert " passed" in interpreted("pytest", "-q", "-p", "no:cacheprovider", "tests/cuda/device")


@pytest.mark.parametrize(
    "flags", [[], ["--kernels", "all=library", "--eager"]], ids=["own", "library"]
)
def test_a_file_of_jobs_gives_transformers_tokens_end_to_end(tiny_folder, tmp_path, flags):
    prompts = ["Once upon a time, far from any town or road, there lived a miller who", "Hi"]
    asked = {"max_tokens": 5, "temperature": 0, "include": ["token_ids", "prompt_token_ids"]}
    jobs = tmp_path / "jobs.jsonl"
    jobs.write_text("".join(json.dumps({"prompt": each, **asked}) + "\n" for each in prompts))
    backend = ["--backend", "triton", "--device", "cpu", "--dtype", "float32", *flags]
    output = interpreted("tokenspool", "run", jobs, "--model", tiny_folder, *backend)

    results = [json.loads(line) for line in output.splitlines()]
    assert len(results) == len(prompts)
    for result in results:
        assert result["token_ids"] == oracle.generate(tiny_folder, result["prompt_token_ids"], 5)


@pytest.mark.parametrize(
    ("interpret", "dtype", "advice"),
    [(False, "float32", "TRITON_INTERPRET=1"), (True, "bfloat16", "--dtype float32")],
)
def test_what_cannot_run_on_a_cpu_is_refused(interpret, dtype, advice):
    import tokenspool.worker.kernels.cuda.backend  # noqa: F401  Before the knob can affect it.

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = interpret
        with pytest.raises(SetupError, match=advice):
            choose_kernels(
                KernelOptions("cpu", dtype, "triton"), torch.device("cpu"), torch.float32
            )
