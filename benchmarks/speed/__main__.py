"""Time tokenspool, through Redis and Celery, beside its peers. See docs/performance.md."""

import argparse
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from transformers import AutoConfig

from benchmarks import machine
from benchmarks.host import export
from benchmarks.speed import report, workloads
from benchmarks.speed.contenders import Library, LlamaCpp, Tokenspool, vllm_environment


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=workloads.NAMES, help="also `long`; by default, the five")
    workloads.add_flags(parser)
    add("--transformers-rounds", type=int, default=1, help="it is slow, and never the closest")
    add("--against", metavar="REVISION", help="also time this commit's worker")
    add("--quantised", metavar="FOLDER", help="also time this form of the model")
    add("--quantize", nargs="+", default=[], choices=["int8", "int4"], help="also time these")
    add("--vllm", type=Path, help="a virtual environment that has vLLM")
    add("--llama-cpp", nargs=2, metavar=("SERVER", "GGUF"))
    add("--gguf", nargs="+", default=[], type=Path, help="more files for it, shown by their names")
    add("--interval", type=float, default=0, help="also offer 24 `chat` jobs this many s apart")
    add("--chart", type=Path, help="write an SVG here")
    return parser.parse_args()


def start_contenders(options, folder, warm_up, stack):
    log = stack.enter_context((folder / "contenders.log").open("w"))
    dtype = machine.peer_dtype()

    def library(name, **environment):
        return stack.enter_context(Library(name, options.model, dtype, log, warm_up, **environment))

    contenders = {"tokenspool": Tokenspool(options.model, folder, warm_up)}
    if options.against:
        older = export(options.against, folder / "against")
        contenders[options.against] = Tokenspool(options.model, folder, warm_up, older)
    if options.quantised:
        contenders["quantised"] = Tokenspool(options.quantised, folder, warm_up)
    for each in options.quantize:
        contenders[each] = Tokenspool(options.model, folder, warm_up, quantize=each)
    if options.vllm:
        contenders["vllm"] = library("vllm", **vllm_environment(options.vllm))
    if options.llama_cpp:
        contenders["llama.cpp"] = LlamaCpp(*options.llama_cpp, log, warm_up)
        for each in options.gguf:
            contenders[each.stem] = LlamaCpp(options.llama_cpp[0], each, log, warm_up)
    if options.transformers_rounds:
        contenders["transformers"] = library("transformers")
    return contenders


def main():
    options = parse_arguments()
    config = AutoConfig.from_pretrained(options.model)
    jobs, warm_up = workloads.load(options, {*options.workloads, "chat"})
    host = machine.Machine(workloads.least_work([{"ids": [0], "max_tokens": 1}], config)[1])
    folder = Path(tempfile.mkdtemp(prefix="tokenspool-speed-"))
    print(f"Logs and results are in {folder}", file=sys.stderr)

    timings, flops, bandwidth = defaultdict(lambda: defaultdict(list)), [], []
    with ExitStack() as stack:
        contenders = start_contenders(options, folder, warm_up, stack)
        for number in range(options.rounds):
            for workload in options.workloads:
                flops.append(host.flops(0.5))
                bandwidth.append(host.bandwidth(0.5))
                scores = not jobs[workload][0]["max_tokens"]
                sits_out = {n: scores for n, own in contenders.items() if isinstance(own, LlamaCpp)}
                sits_out["transformers"] = number >= options.transformers_rounds
                for name in [name for name in contenders if not sits_out.get(name)]:
                    timing = contenders[name].run(jobs[workload])
                    timings[workload][name].append(timing)
                    print(f"{workload}: {name} {timing.seconds:.2f} s", file=sys.stderr)
        streaming = [name for name in report.COLOURS if name in contenders and options.interval]
        steady = {
            name: contenders[name].run(jobs["chat"][:24], options.interval) for name in streaming
        }

    rates = median(flops), median(bandwidth)
    limits = {
        name: [
            work / rate for work, rate in zip(workloads.least_work(of, config), rates, strict=True)
        ]
        for name, of in jobs.items()
    }
    seconds = report.medians(timings)
    print(f"{machine.describe()}: {rates[0] / 1e9:.0f} GFLOP/s, {rates[1] / 1e9:.0f} GB/s\n")
    print(report.times_table(seconds, list(contenders), limits))
    print(report.memory_table(timings, list(contenders)))
    if steady:
        print(report.latency_table({name: timing.arrivals for name, timing in steady.items()}))
    if options.chart:
        options.chart.write_text(report.chart(seconds))


if __name__ == "__main__":
    main()
