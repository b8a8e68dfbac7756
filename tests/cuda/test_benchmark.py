import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ABSENT = ["pydantic", "redis", "celery", "kombu", "typer", "llguidance"]


def benchmark(*flags, path=""):
    linked = subprocess.check_output([ROOT / "scripts/link"], text=True).strip()
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--tiny", *flags],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": f"{linked}{os.pathsep}{path}", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )


def test_the_checks_and_the_engine_run_without_the_queues_packages(tmp_path):
    blocker = f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    done = benchmark("--shape", "tiny-int4", "--parts", "checks", "engine", path=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"\| checks \|.*\| ok \|", done.stdout)) == 9
    assert len(re.findall(r"\| engine \| \w+ \| \d+ of \d+ \|", done.stdout)) == 7


def test_the_stack_is_timed_on_every_workload_and_a_peer_that_fails_fails_the_run():
    done = benchmark("--shape", "tiny-moe", "--parts", "stack", "vllm", "--vllm", "false")
    assert done.returncode == 1
    assert re.search(r"\| stack( \| [\d.]+){8} \|", done.stdout), done.stdout + done.stderr
    assert re.search(r"bandwidth limit( \| [\d.]+%){2} \|", done.stdout)
    assert re.findall(r"\| (\w+) \|.*FAILED", done.stdout) == ["vllm"]
