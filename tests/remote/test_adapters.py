"""A job's `adapter` is one of vLLM's, by its name there. This runs only under scripts/test-vllm."""

import pytest

from support.adapters import adapt
from support.checkpoints import SMOL
from support.plain import result, submit
from support.servers.real import HAS_VLLM, VllmServer
from support.stack import Stack
from tests.engine.test_adapters import job, logprobs_by
from tokenspool import Result


@pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM")
def test_vllm_runs_the_adapter_that_a_job_names(tmp_path):
    peer = adapt(SMOL, tmp_path / "lora", spread=0.15, r=8, target_modules=["q_proj", "v_proj"])
    flags = "--dtype", "bfloat16", "--enable-lora", "--lora-modules", f"team={tmp_path / 'lora'}"
    with (
        VllmServer(tmp_path, SMOL, *flags) as vllm,
        Stack(tmp_path, SMOL, **vllm.settings) as stack,
    ):
        assert [*stack.worker.presence().adapters] == ["team"]
        ids = [submit(stack.redis, SMOL, job(name, max_tokens=20)) for name in ("team", None)]
        adapted, plain = (Result(id=id, **result(stack.redis, id)) for id in ids)

    def error_of(result):
        expected = logprobs_by(peer, job(None), result)
        return sum(abs(a - b) for a, b in zip(result.logprobs, expected, strict=True))

    assert (adapted.model.adapter.name, plain.model.adapter) == ("team", None)
    assert error_of(adapted) < error_of(plain) / 4  # vLLM has adapters only in 16 bits.
