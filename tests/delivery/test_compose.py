"""The Compose files, as far as they can be checked without a Docker engine."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import typer
import yaml

from support.stack import ROOT, clean_environment, free_port, wait_until
from tokenspool.cli.serve import serve
from tokenspool.cli.worker import worker
from tokenspool.schemas.settings import EngineSettings, variable

COMPOSE = ROOT / "docker-compose.yml"


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose on PATH")
@pytest.mark.parametrize("gpu", [False, True])
def test_compose_accepts_the_files(gpu):
    files = ["-f", COMPOSE] + (["-f", ROOT / "docker-compose.gpu.yml"] if gpu else [])
    config = subprocess.check_output(["docker-compose", *files, "config", "--format", "json"])
    assert ("nvidia" in json.dumps(json.loads(config)["services"]["worker"])) == gpu


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose on PATH")
@pytest.mark.parametrize("base", [[], ["-f", COMPOSE]])
def test_the_vllm_stack_gives_its_worker_and_its_server_one_model_and_no_public_port(base):
    command = ["docker-compose", *base, "-f", ROOT / "docker-compose.vllm.yml", "config"]
    chosen = {"TOKENSPOOL_MODEL": "org/model", "TOKENSPOOL_DTYPE": "float16"}
    services = yaml.safe_load(subprocess.check_output(command, env=clean_environment(**chosen)))[
        "services"
    ]
    given, vllm = services["worker"]["environment"], services["vllm"]
    settings = {name: given[variable(name)] for name in EngineSettings.model_fields}
    engine = EngineSettings(**{name: value for name, value in settings.items() if value})
    assert (engine.engine, engine.engine_url, engine.unused) == ("vllm", "http://vllm:8001", [])
    assert vllm["command"][0] == given["TOKENSPOOL_MODEL"] == "org/model"
    assert {"--port=8001", "--dtype=float16"} <= {*vllm["command"]}
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1", "127.0.0.1"]


def test_ports_are_on_loopback_and_nothing_keeps_workers_from_scaling():
    services = yaml.safe_load(COMPOSE.read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port.split(":")[0] for port in ports] == ["127.0.0.1", "127.0.0.1"]
    assert not services["worker"].keys() & {"ports", "container_name"}


@pytest.mark.parametrize("service", ["worker", "gateway"])
def test_every_setting_is_passed_on(service):
    described = yaml.safe_load(COMPOSE.read_text())["services"][service]
    application = typer.Typer(add_completion=False)
    application.command()({"worker": worker, "gateway": serve}[service])
    options = typer.main.get_command(application).params
    wanted = {each.envvar for each in options if each.opts[0] not in described["command"]}
    if service == "gateway":  # These are for a private worker.
        wanted -= {*map(variable, ["model", "data_dir", *EngineSettings.model_fields])}
    else:  # A secret has no flag, since other users can see those.
        wanted.add(variable("engine_api_key"))
    assert {name for name in described["environment"] if name.startswith("TOKENSPOOL_")} == wanted


@pytest.mark.parametrize(
    ("each", "expected"), [("1", ["0", "1", "2"]), ("2", ["0,1", "2,3", "4,5"])]
)
def test_workers_take_a_gpu_each_and_a_new_one_takes_a_dead_ones(tmp_path, each, expected):
    described = yaml.safe_load((ROOT / "docker-compose.gpu.yml").read_text())["services"]["worker"]
    command = [part.replace("$$", "$") for part in described["entrypoint"]]
    command += "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec cat"
    environment = clean_environment(HOME=str(tmp_path), TOKENSPOOL_TENSOR_PARALLEL=each)
    (tmp_path / ".cache").mkdir()
    with contextlib.ExitStack() as running:

        def start():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = running.enter_context(subprocess.Popen(command, env=environment, **pipes))
            return process.stdout.readline().strip(), process

        workers = dict(start() for _ in expected)
        assert [*workers] == expected
        workers[expected[1]].kill()
        workers[expected[1]].wait()
        assert start()[0] == expected[1]


def test_each_service_runs_its_own_command_and_passes_its_own_health_check(tmp_path, tiny_folder):
    # Here all three share a host, so each gets a free port, and listens on loopback only.
    ports = {port: str(free_port()) for port in ("6379", "9464", "8000")}
    text = re.sub("|".join(ports), lambda port: ports[port[0]], COMPOSE.read_text())
    text = text.replace("//redis:", "//127.0.0.1:").replace("0.0.0.0", "127.0.0.1")
    text = text.replace("[redis-server,", "[redis-server, --bind, 127.0.0.1,")
    text = re.sub(r"\$\{TOKENSPOOL_MODEL:-.*\}", str(tiny_folder), text)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    with contextlib.ExitStack() as running:
        for service in yaml.safe_load(text)["services"].values():
            given = {name: value for name, value in service.get("environment", {}).items() if value}
            place = {"cwd": tmp_path, "env": clean_environment(PATH=path, **given)}

            def is_healthy(check=service["healthcheck"]["test"][1:], place=place):
                return subprocess.run(check, capture_output=True, **place).returncode == 0

            assert not is_healthy()
            process = running.enter_context(subprocess.Popen(service["command"], **place))
            running.callback(process.terminate)
            wait_until(lambda p=process: p.poll() is not None or is_healthy(), 300, interval=0.5)
            assert process.poll() is None

        request = {"model": str(tiny_folder), "prompt": "Hi", "max_tokens": 4, "temperature": 0}
        url = f"http://127.0.0.1:{ports['8000']}/v1/completions"
        answer = httpx.post(url, json=request, timeout=120, trust_env=False).json()
        assert answer["usage"]["completion_tokens"] == 4
