"""Time one runner on one checkpoint. Each is a context that gives `run(jobs, workload)`.

`run` returns how many tokens each job generated, and anything else that is worth reporting.
"""

import json
import os
import shlex
import statistics
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from benchmarks.gpu.workloads import WORKLOADS, Job, jobs_of, report


@contextmanager
def vllm(options):
    """`LLM.generate` on its defaults, with every job offered at once."""
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(options.variant == "exact"))
    from vllm import LLM, SamplingParams

    llm = LLM(
        options.folder, tensor_parallel_size=1 + (options.variant == "two"), **options.settings
    )

    def run(jobs, workload):
        how = {"temperature": 0}
        if workload.sampled:
            how = {"temperature": 1, "top_p": 0.9, "logprobs": 5}
        if workload.scored:
            how["prompt_logprobs"] = 0
        prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
        asked = [SamplingParams(max_tokens=job.tokens, ignore_eos=True, **how) for job in jobs]
        outputs = llm.generate(prompts, asked, use_tqdm=False)
        return [len(each.outputs[0].token_ids) for each in outputs], {}

    yield run


@contextmanager
def stack(options):
    """`Client.map`, through Redis and a worker."""
    import tokenspool

    def run(jobs, workload):
        how = {"temperature": 0, "ignore_eos": True, "prompt_logprobs": workload.scored}
        if workload.sampled:
            how |= {"temperature": 1, "top_p": 0.9, "logprobs": True, "top_logprobs": 5}
        made = ({"prompt_token_ids": job.prompt, "max_tokens": job.tokens, **how} for job in jobs)
        return [each.completion_tokens for each in client.map(made, window=len(jobs))], {}

    if options.variant == "vllm":
        from tokenspool.worker.loading.remote import VLLM_SERVE

        python = f"{shlex.quote(options.vllm)} -m vllm.entrypoints.cli.main"
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.settings.items()]
        command = f"{VLLM_SERVE.replace('vllm', python, 1)} {shlex.join(flags)}"
        settings = {"engine": "vllm", "engine_command": command}
    else:
        # Random weights repeat themselves, which speculation would turn into a false win.
        settings = {"speculate": 0, "exact": options.variant == "exact", **options.settings}
        settings["tensor_parallel"] = 1 + (options.variant == "two")
    with tokenspool.local(options.folder, **settings) as client:
        yield run


@contextmanager
def engine(options):
    """With no queue and no text. If the host never waits, it is the host that sets the pace."""
    from tokenspool.worker.engine.interface import Request, Sampling
    from tokenspool.worker.engine.native.core import EngineCore
    from tokenspool.worker.engine.native.device.transfer import Download
    from tokenspool.worker.engine.native.limits import choose_limits
    from tokenspool.worker.engine.native.sequence import Sequence
    from tokenspool.worker.kernels.choose import KernelOptions
    from tokenspool.worker.models.files.checkpoint import open_checkpoint
    from tokenspool.worker.models.load import load_model

    model = load_model(
        open_checkpoint(options.folder), KernelOptions(exact=options.variant == "exact")
    )
    core, waits, wait = (
        EngineCore(model, choose_limits(model, **options.settings)),
        [],
        Download.wait,
    )

    def timed_wait(download):
        start, arrays = time.perf_counter(), wait(download)
        waits.append(time.perf_counter() - start)
        return arrays

    def run(jobs, workload):
        how = {"sampling": Sampling(temperature=1, top_p=0.9), "top": 5} if workload.sampled else {}
        how["score_from"] = 1 if workload.scored else None
        sequences = [Sequence(Request(job.prompt, job.tokens, **how)) for job in jobs]
        core.runner.steps = core.runner.replayed_steps = 0
        waits.clear()
        for sequence in sequences:
            core.add(sequence)
        while not core.idle:
            core.step()
        steps = {"steps": core.runner.steps, "replayed": core.runner.replayed_steps}
        return [each.generated for each in sequences], steps | {"host_waited": sum(waits)}

    Download.wait = timed_wait
    yield run


RUNNERS = {"stack": stack, "engine": engine, "vllm": vllm}


def seconds_by_kernel(run):
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    spent = Counter()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            library = "nvjet" in event.name() or "gemm" in event.name()
            spent["cuBLAS" if library else event.name()[:40]] += event.duration_ns() / 1e9
    return {"all": spent.total(), **dict(spent.most_common(9))}


def main(options):
    vocabulary = json.loads(Path(options.folder, "config.json").read_text())["vocab_size"]
    started = time.perf_counter()
    with RUNNERS[options.runner](options) as run:
        report(start_seconds=time.perf_counter() - started)
        for name in options.workloads:
            workload, times = WORKLOADS[name].shrunk(options.shrink), []
            warm_up = jobs_of(workload, vocabulary, seed=-1)[:48]
            run([Job(job.prompt[:2000], min(job.tokens, 8)) for job in warm_up], workload)
            # A single job is short, so it always gets a median of three.
            for seed in range(max(options.rounds, 3 if name == "single" else 1)):
                jobs, start = jobs_of(workload, vocabulary, seed), time.perf_counter()
                counts, more = run(jobs, workload)
                times.append(time.perf_counter() - start)
                assert counts == [job.tokens for job in jobs], "a job came back short"
            if options.profile and options.runner == "engine":
                jobs = jobs_of(workload, vocabulary, seed=-2)
                more["kernels"] = seconds_by_kernel(partial(run, jobs, workload))
            report(workload=name, seconds=statistics.median(times), **more)


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
