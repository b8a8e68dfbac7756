"""Real llama.cpp and vLLM servers on loopback.

Both are taken from PATH. vLLM takes minutes to install and to start, so tests use it only under
scripts/with-vllm.
"""

import contextlib
import json
import os
import signal
import subprocess
import time

from support.scraping import fetch
from support.stack import free_port, wait_until

HAS_VLLM = "WITH_VLLM" in os.environ


class Server:
    """`stop()` is a crash, and `start()` reuses the port."""

    def __init__(self, folder, command):
        self.port, self._command = free_port(), [*map(str, command)]
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        self.start()

    @property
    def settings(self):
        """For a worker."""
        return {"engine": self.engine, "engine_url": self.url}

    def start(self):
        command = [*self._command, "--host", "127.0.0.1", "--port", str(self.port)]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, process_group=0)
        try:
            wait_until(self._is_healthy, timeout=900, interval=0.05)
        except BaseException:
            self.stop()
            raise

    def _is_healthy(self):
        assert self.process.poll() is None, self._log.read_text(errors="replace")[-4000:]
        with contextlib.suppress(OSError):
            return fetch(self.port, "/health")[0] == 200

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def metric(self, name):
        lines = fetch(self.port, "/metrics")[1].splitlines()
        samples = (line.rpartition(" ") for line in lines)
        return sum(float(value) for key, _, value in samples if key.partition("{")[0] == name)

    @contextlib.contextmanager
    def paused(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class LlamaServer(Server):
    engine = "llama.cpp"
    # As exact as it can be, so that transformers is a close oracle.
    EXACT = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"

    def __init__(self, folder, gguf, *options, slots=4, context=512, threads=1):
        """`context` is each slot's."""
        sizes = "--parallel", slots, "--ctx-size", slots * context, "--threads", threads
        super().__init__(folder, ["llama-server", "--model", gguf, "--metrics", *sizes, *options])

    def requests(self):
        """How many it is running."""
        return sum(slot["is_processing"] for slot in json.loads(fetch(self.port, "/slots")[1]))

    def steps(self):
        return self.metric("llamacpp:n_decode_total")


class VllmServer(Server):
    engine = "vllm"

    def __init__(self, folder, model, *options, slots=4, context=512):
        sizes = "--max-num-seqs", slots, "--max-model-len", context
        super().__init__(folder, ["vllm", "serve", model, "--dtype", "float32", *sizes, *options])

    def requests(self):
        """How many it is running or has waiting."""
        return self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting")

    def steps(self):
        return self.metric("vllm:iteration_tokens_total_count")
