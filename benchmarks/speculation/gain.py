"""One job at a time, with real weights and natural endings, beside the peers' n-gram drafting.

The contenders take turns job by job. The peers' outputs are not ours, so theirs are timed by token.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import machine
from benchmarks.host import export
from benchmarks.speculation.tasks import TASKS, tasks
from benchmarks.speed import report, workloads
from benchmarks.speed.contenders import Library, LlamaCpp, vllm_environment
from support.releases import import_path
from support.stack import ROOT, WORKER, Stack
from tokenspool import Client, Job

# Its defaults wait for a match of 24 tokens, which short outputs never have.
LLAMA_CPP_NGRAMS = ["--spec-type", "ngram-mod", "--spec-ngram-mod-n-match", "3"]
LLAMA_CPP_NGRAMS += ["--spec-ngram-mod-n-min", "1", "--spec-ngram-mod-n-max", "6"]


@contextmanager
def tokenspool(checkout, model, folder, outputs, **settings):
    """Each contender yields a function that runs a job, and returns its number of tokens."""

    def generate(job):
        result = client.submit(Job(**job | {"id": None, "ids": None})).result()
        outputs.setdefault(json.dumps(job), set()).add(result.text)
        return result.completion_tokens

    command = ("env", f"PYTHONPATH={import_path(checkout)}", *WORKER)
    with (
        Stack(tempfile.mkdtemp(dir=folder), model, command=command, **settings) as stack,
        Client(stack.url, model=stack.model) as client,
    ):
        yield generate


@contextmanager
def vllm(venv, model, log, warm_up):
    how = model, machine.peer_dtype(), log, warm_up
    with Library("vllm-ngram", *how, **vllm_environment(venv)) as library:
        yield lambda job: library.run([job]).arrivals[0][0][1]


@contextmanager
def llama_cpp(server, gguf, log, warm_up):
    peer = LlamaCpp(server, gguf, log, warm_up, LLAMA_CPP_NGRAMS)
    with peer.serving():
        yield peer.generate


def contenders_of(options, folder, log, warm_up, outputs):
    model = options.model
    yield "tokenspool", tokenspool(ROOT, model, folder, outputs)
    yield "`--speculate 0`", tokenspool(ROOT, model, folder, outputs, speculate=0)
    if options.against:
        checkout = export(options.against, Path(tempfile.mkdtemp(dir=folder), "against"))
        # Another release may sum in another order, so its texts are not compared.
        yield f"`{options.against}`", tokenspool(checkout, model, folder, outputs={})
    if options.llama_cpp:
        yield "llama.cpp", llama_cpp(*options.llama_cpp, log, warm_up)


def measure(options, jobs, warm_up, folder, log, running):
    """Each contender's seconds and tokens. All but those `running` start anew for each task."""
    outputs = {}
    with ExitStack() as stack:
        starting = contenders_of(options, folder, log, warm_up, outputs)
        contenders = {name: stack.enter_context(each) for name, each in starting} | running
        totals = {name: [0.0, 0] for name in contenders}
        for generate in contenders.values():
            generate(warm_up[0] | {"json_schema": {"type": "boolean"}, "ignore_eos": False})
        for job in jobs:
            for name, generate in contenders.items():
                started = time.perf_counter()
                totals[name][1] += generate(job)
                totals[name][0] += time.perf_counter() - started
    if any(len(texts) > 1 for texts in outputs.values()):
        sys.exit("Our workers gave different texts for one job.")
    return totals


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speculation.gain", description=__doc__)
    add = parser.add_argument
    add("tasks", nargs="*", default=TASKS)
    add("--jobs", type=Path, required=True, help="a folder with extract.jsonl and chat.jsonl")
    add("--model", default=workloads.SMOL)
    add("--against", metavar="REVISION", help="also time this commit")
    add("--vllm", type=Path, help="a virtual environment that has vLLM")
    add("--llama-cpp", nargs=2, metavar=("SERVER", "GGUF"))
    options = parser.parse_args()
    tokenizer, rows = AutoTokenizer.from_pretrained(options.model), []
    warm_up = workloads.with_ids(workloads.warm_up_jobs(), tokenizer)
    folder = Path(tempfile.mkdtemp(prefix="tokenspool-speculation-"))
    print(f"Logs are in {folder}", file=sys.stderr)
    with (folder / "contenders.log").open("w") as log, ExitStack() as stack:
        running = {}
        if options.vllm:  # It is slow to start, and drafts nothing from one job for the next.
            running["vLLM"] = stack.enter_context(vllm(options.vllm, options.model, log, warm_up))
        for task in options.tasks:
            jobs = workloads.with_ids(tasks(options.jobs)[task], tokenizer)
            totals = measure(options, jobs, warm_up, folder, log, running)
            cells = [f"{1000 * s / tokens:.1f} ({s:.1f} s)" for s, tokens in totals.values()]
            rows.append([f"`{task}`, {len(jobs)} jobs", *cells])
            print(*rows[-1], file=sys.stderr)
    print(f"{machine.describe()}\n\n{report.table(['Milliseconds a token', *totals], rows)}")


if __name__ == "__main__":
    main()
