"""From a worker's second start to the first token of a waiting job, beside `import torch`.

python -m benchmarks.start [MODEL [the worker's flags]]
"""

import subprocess
import sys
import tempfile
import time
from statistics import median

from support.checkpoints import SMOL
from support.stack import RedisServer, clean_environment
from tokenspool import Client, Job

ROUNDS = 5


def seconds_to_import_torch():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - start


def seconds_to_first_token(url, model, flags):
    command = [sys.executable, "-m", "tokenspool", "worker", "--model", model, "--redis", url]
    with Client(url, model=model) as client:
        job = client.submit(Job(prompt="Once upon a time", max_tokens=1))
        start = time.perf_counter()
        environment = clean_environment(TOKENSPOOL_LOG_LEVEL="warning")
        with subprocess.Popen([*command, *flags], env=environment) as worker:
            job.result()
            seconds = time.perf_counter() - start
            worker.terminate()
    return seconds


def main(model=SMOL, *flags):
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        seconds_to_first_token(server.url, model, flags)  # It may download, and compile.
        rounds = [
            (seconds_to_first_token(server.url, model, flags), seconds_to_import_torch())
            for _ in range(ROUNDS)
        ]
    ours, torch = map(median, zip(*rounds, strict=True))
    print(f"first token {ours:.2f} s; import torch {torch:.2f} s; {ours / torch:.2f} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
