"""Each contender times a list of jobs with a warm model and an empty prefix cache."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.request import Request, urlopen

from benchmarks.machine import CORES
from support.releases import import_path
from support.stack import WORKER, Stack, clean_environment, free_port, wait_until
from tokenspool import Client, Job


@dataclass
class Timing:
    seconds: float
    arrivals: list | None  # Per job: (seconds since it was offered, tokens) for each delivery.
    peak_bytes: int


def peak_bytes(pid):
    """The most resident memory of a process, plus that of each of its descendants."""
    own = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return own + sum(peak_bytes(child) for each in lists for child in each.read_text().split())


def offer(jobs, interval, stream, at_once):
    """Start `stream(job)` every `interval` seconds, and note when it yields each token count."""
    start = time.perf_counter()

    def follow(index):
        due = start + index * interval
        time.sleep(max(0, due - time.perf_counter()))
        arrivals = [(time.perf_counter() - due, tokens) for tokens in stream(jobs[index]) if tokens]
        assert sum(tokens for _, tokens in arrivals) == jobs[index]["max_tokens"]
        return arrivals

    with ThreadPoolExecutor(at_once) as pool:
        arrivals = list(pool.map(follow, range(len(jobs))))
    return time.perf_counter() - start, arrivals


class Tokenspool:
    """`tokenspool run --redis`, start-up and exit included, against a new worker each time.

    It does not speculate: these jobs ignore EOS, so they repeat themselves, and would flatter it.
    """

    def __init__(self, model, folder, warm_up, checkout=None, quantize=None):
        """With `checkout`, the worker is that of an older commit, on its defaults."""
        self._model, self._folder, self._warm_up = model, folder, warm_up
        self._settings = {"speculate": 0} | ({"quantize": quantize} if quantize else {})
        if checkout:
            self._settings = {"command": ("env", f"PYTHONPATH={import_path(checkout)}", *WORKER)}

    def run(self, jobs, interval=0):
        with self.warm_stack() as stack:
            if interval:
                seconds, arrivals = self._stream(stack, jobs, interval)
            else:
                seconds, arrivals = self._time(stack, jobs), None
            servers = stack.worker.process, stack.server.process
            return Timing(seconds, arrivals, sum(peak_bytes(each.pid) for each in servers))

    @contextlib.contextmanager
    def warm_stack(self):
        with Stack(self._folder / "redis", self._model, device="cpu", **self._settings) as stack:
            self._time(stack, self._warm_up)
            yield stack

    @contextlib.contextmanager
    def running(self, stack, jobs):
        """The command's process. Afterwards, its results are checked."""
        source, results = self._folder / "jobs.jsonl", self._folder / f"{time.time_ns()}.jsonl"
        source.write_text("".join(json.dumps(job | {"ids": None}) + "\n" for job in jobs))
        command = [sys.executable, "-m", "tokenspool", "run", source, "-o", results]
        command += ["--redis", stack.url, "--model", stack.model]
        environment = clean_environment(PYTHONDONTWRITEBYTECODE="")  # An install has its bytecode.
        log = self._folder / "run.log"
        with log.open("w") as errors:
            process = subprocess.Popen(command, stderr=errors, env=environment)
        try:
            yield process
        finally:
            process.kill()
        assert process.wait() in (0, 1), log.read_text()
        rows = [*map(json.loads, results.open())]
        assert [row.get("completion_tokens") for row in rows] == [job["max_tokens"] for job in jobs]
        # Random weights may write only tokens that have no text, which `run` takes for no answer.
        failures = {(row["error"]["code"], row["text"]) for row in rows if "error" in row}
        assert failures <= {("incomplete_output", "")}, log.read_text()

    def _time(self, stack, jobs):
        start = time.perf_counter()
        with self.running(stack, jobs) as process:
            process.wait()
            return time.perf_counter() - start

    def _stream(self, stack, jobs, interval):
        def stream(job):
            fields = job | {"id": None, "ids": None, "include": ["token_counts"]}
            for chunk in client.submit(Job(**fields)).stream():
                yield chunk.token_counts[0]

        with Client(stack.url, model=stack.model) as client:
            return offer(jobs, interval, stream, len(jobs))


class Library(contextlib.AbstractContextManager):
    """One of `inprocess.py`'s. It is loaded once, and is stopped while the others run."""

    def __init__(self, name, model, dtype, log, warm_up, python=sys.executable, **environment):
        self._process = subprocess.Popen(
            [python, "-P", Path(__file__).with_name("inprocess.py"), name, model, dtype],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | environment,
            process_group=0,
        )
        self.run(warm_up)

    @property
    def pid(self):
        return self._process.pid

    def run(self, jobs, interval=0):
        os.killpg(self.pid, signal.SIGCONT)
        self.send(jobs, interval)
        timing = self.receive()
        os.killpg(self.pid, signal.SIGSTOP)
        return timing

    def send(self, jobs, interval=0):
        """Returns the file on which the answer will come."""
        print(json.dumps([jobs, interval]), file=self._process.stdin, flush=True)
        return self._process.stdout

    def receive(self):
        answer = self._process.stdout.readline()
        assert answer, "the contender exited; see its log"
        return Timing(*json.loads(answer), peak_bytes(self.pid))

    def __exit__(self, *_):
        os.killpg(self.pid, signal.SIGKILL)


def vllm_environment(venv):
    """What vLLM's CPU guide recommends, with its usage reports off and its sockets on loopback."""
    return {
        "python": str(venv / "bin/python"),
        "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{venv / 'lib/libiomp5.so'}",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{CORES - 1}",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


class LlamaCpp:
    """A new `llama-server` each time. It cannot score a prompt."""

    def __init__(self, server, gguf, log, warm_up, flags=()):
        self._command = [server, "-m", gguf, "--host", "127.0.0.1", "-t", str(CORES)]
        self._command += ["-np", "64", "-c", "32768", "-kvu", *flags]
        self._log, self._warm_up = log, warm_up

    def run(self, jobs, interval=0):
        # A slot keeps its own prefix, so one-token jobs go fastest through a single one.
        at_once = 1 if jobs[0]["max_tokens"] == 1 else 64
        with self.serving() as server:
            result = offer(jobs, interval, self._stream if interval else self._complete, at_once)
            return Timing(*result, peak_bytes(server.pid))

    @contextlib.contextmanager
    def serving(self):
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        command = [*self._command, "--port", str(port)]
        with subprocess.Popen(command, stdout=self._log, stderr=self._log) as server:
            try:
                wait_until(self._healthy)
                offer(self._warm_up, 0, self._complete, 4)
                yield server
            finally:
                server.kill()

    def generate(self, job):
        """Returns the number of tokens."""
        return json.load(self._post(job, stream=False))["tokens_predicted"]

    def _healthy(self):
        with contextlib.suppress(OSError):
            return urlopen(f"{self._url}/health").status == 200

    def _post(self, job, stream):
        body = {"prompt": job["ids"], "n_predict": job["max_tokens"], "stream": stream}
        body |= {"temperature": job["temperature"], "top_p": job.get("top_p", 1), "top_k": 0}
        body |= {"min_p": 0, "n_probs": job.get("top_logprobs", 0)}
        body |= {name: job[name] for name in ("ignore_eos", "json_schema") if name in job}
        return urlopen(Request(f"{self._url}/completion", json.dumps(body).encode()))

    def _complete(self, job):
        yield self.generate(job)

    def _stream(self, job):
        seen = 0
        for line in self._post(job, stream=True):
            if line.startswith(b"data: "):
                so_far = json.loads(line[6:])["tokens_predicted"]
                yield so_far - seen
                seen = so_far
