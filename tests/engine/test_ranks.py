"""--tensor-parallel: any number of ranks gives the same bits, and each holds only its share."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from pathlib import Path

import msgpack
import pytest

from support.adapters import adapt
from support.checkpoints import random_model
from support.families import FAMILIES
from support.plain import fold, result, stream, submit, wait_for_chunk
from support.quantising import write_quantised
from support.stack import ROOT, SHORT_LEASE, WORKER, Worker, clean_environment, is_alive, wait_until
from tests.engine.ranks import SIZES
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.kernels.choose import KernelOptions
from tokenspool.worker.kernels.cpu.packing import Arena
from tokenspool.worker.loading import tensor_parallel
from tokenspool.worker.models.files.checkpoint import open_checkpoint
from tokenspool.worker.models.load import load_model
from tokenspool.worker.models.ranks import Ranks

# All have two KV heads, so four ranks have to copy them.
MODELS = FAMILIES | {"llama": {"tie_word_embeddings": True}, "qwen2": {}}
MODELS |= {"llama+int8": MODELS["llama"], "qwen3_5_moe_text+int4": FAMILIES["qwen3_5_moe_text"]}
SCHEMES = ["fp8-block", "ct-int4-zeros", "gptq-act-order", "awq", "mxfp4"]
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "lora+int8": ("qwen2", {"target_modules": r".*(_proj|lm_head|embed_tokens)"}),
    "lora of experts": (
        "qwen3_5_moe_text",
        {"target_modules": r".*_proj\w*", "target_parameters": STACKED},
    ),
}
JOB = {
    "adapter": "a",
    "prompt": "Once",
    "seed": 5,
    "temperature": 1,
    "max_tokens": 2000,
    "ignore_eos": True,
}
JOB |= {"include": ["token_ids"], "logprobs": True, "repetition_penalty": 1.1}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, settings in MODELS.items():
        heads = {"linear_num_value_heads": 8} if "qwen3_5" in name else {}
        random_model(name.partition("+")[0], vocab_size=211, **settings | heads).save_pretrained(
            folder / name / "model"
        )
    for name in SCHEMES:
        write_quantised(folder / name, name).rename(folder / name / "model")
    for name, (base, settings) in ADAPTERS.items():
        adapt(folder / base / "model", folder / name / "model", **settings)
    command = sys.executable, "-m", "tests.engine.ranks", folder
    environment = clean_environment(GLOO_SOCKET_IFNAME="lo")
    ranks = [subprocess.Popen([*command, str(i)], cwd=ROOT, env=environment) for i in range(4)]
    try:
        wait_until(lambda: any(codes := [r.poll() for r in ranks]) or None not in codes, 600)
        assert [each.poll() for each in ranks] == [0] * 4
    finally:
        for each in ranks:
            each.kill()
            each.wait()
    return [json.loads((folder / f"{index}.json").read_bytes()) for index in range(4)]


@pytest.mark.parametrize("name", [*MODELS, *SCHEMES, *ADAPTERS])
def test_one_two_and_four_ranks_give_the_same_bits(reports, name):
    keys = [f"{name} on {size}" for size in SIZES]
    runs = [report[key] for key in keys for report in reports if key in report]
    assert len(runs) == sum(SIZES)
    assert all(each == runs[-1] for each in runs)
    assert not any(fault for *_, fault in runs[-1])


@pytest.mark.parametrize("scheme", [None, "ct-int4"])
def test_a_rank_holds_only_its_share_of_the_weights_and_the_cache(tmp_path, monkeypatch, scheme):
    shape = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 2048}
    peer = random_model(**shape, num_attention_heads=8, num_key_value_heads=4)
    write_quantised(tmp_path, "ct-int4", peer)
    checkpoint = open_checkpoint(str(tmp_path / ("quantised" if scheme else "plain")))
    monkeypatch.setattr("tokenspool.worker.models.load.checked", lambda model, exact: model)
    allocate, held = Arena.allocate, []

    def counted(*arguments):
        held.append((tensor := allocate(*arguments)).nbytes)
        return tensor

    def bytes_of(ranks):
        held.clear()
        model = load_model(checkpoint, KernelOptions("cpu", "bfloat16", "c"), ranks=ranks)
        return sum(held), model.layout.token_bytes(2)

    monkeypatch.setattr(Arena, "allocate", counted)
    weights, cache = bytes_of(Ranks())
    assert bytes_of(Ranks(2, 1)) == (weights / 2, cache / 2)
    assert bytes_of(Ranks(4, 2)) == (weights / 4, cache / 4)


@pytest.mark.parametrize(
    ("model_type", "size", "message"),
    [("llama", 3, "does not divide the model's 4 heads"), ("gpt2", 2, "needs a model of a native")],
)
def test_a_model_that_cannot_be_split_is_refused(tmp_path, model_type, size, message):
    random_model(model_type, vocab_size=211).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=message):
        load_model(open_checkpoint(str(tmp_path)), KernelOptions("cpu"), ranks=Ranks(size, 0))


def test_ranks_whose_messages_arrive_changed_are_refused(server, tiny_folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import sys
if "tokenspool.worker.loading.tensor_parallel" in sys.orig_argv:
    from torch import distributed
    real = distributed.all_reduce
    distributed.all_reduce = lambda x, **how: real(x.add_(1), **how)
""")
    command = [*WORKER, "--model", tiny_folder, "--redis", server.url, "--tensor-parallel", "2"]
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = clean_environment(PYTHONPATH=path)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2
    assert re.search(
        "the ranks cannot connect: .* arrives changed; .*NCCL_P2P_DISABLE", done.stderr
    )


def test_ranks_that_never_connect_are_refused(monkeypatch):
    monkeypatch.setattr(tensor_parallel, "CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(tensor_parallel, "connect", lambda *_: time.sleep(2))
    workers, (ours, theirs) = tensor_parallel.TensorParallelWorkers("", EngineSettings()), Pipe()
    workers.pipes.append(ours)
    theirs.send(None)  # It has loaded its share.
    with pytest.raises(SetupError, match=r"did not connect within 0.1 s; .*NCCL_DEBUG"):
        workers.join(model=None)


def ranks_of(worker):
    engine = worker.engine_pid()
    return [engine, *map(int, Path(f"/proc/{engine}/task/{engine}/children").read_text().split())]


def test_a_job_outlives_a_dead_rank_a_hung_one_and_the_move_to_one_rank(server, tiny_folder):
    adapt(tiny_folder, lora := server.folder / "lora", target_modules="all-linear")
    redis, quick = server.redis, {"step_timeout": 3, "lease": SHORT_LEASE, "lora": f"a={lora}"}
    with Worker(server, tiny_folder, name="m", tensor_parallel=2, **quick) as split:
        id = submit(redis, "m", JOB)
        for fault in signal.SIGKILL, signal.SIGSTOP:
            wait_for_chunk(redis, id, after=redis.xlen(stream(id)) + 2)
            _, worker = ranks = ranks_of(split)
            os.kill(worker, fault)
            wait_until(lambda ranks=ranks: not any(map(is_alive, ranks)))
        wait_for_chunk(redis, id, after=redis.xlen(stream(id)) + 2)
        ranks = ranks_of(split)
    wait_until(lambda: not any(map(is_alive, ranks)))
    with Worker(server, tiny_folder, name="m", threads=1, **quick):
        wait_for_chunk(redis, id, after=redis.xlen(stream(id)))
        # The job is far longer than the test needs, so only what it has said by now is compared.
        said = fold(msgpack.unpackb(fields[b"chunk"]) for _, fields in redis.xrange(stream(id)))
        calm = result(redis, submit(redis, "m", JOB | {"max_tokens": len(said["token_ids"])}))
    assert (said["token_ids"], said["logprobs"]) == (calm["token_ids"], calm["logprobs"])
    assert calm["text"].startswith(said["text"])
