"""How long a stream pauses when its worker is stopped and another has a free slot.

python -m benchmarks.takeover [--model MODEL] [--trials 3]
"""

import argparse
import contextlib
import signal
import tempfile
import time

from support.checkpoints import SMOL
from support.plain import fcall, stream, submit, wait_for_chunk
from support.stack import DURABLE, RedisServer, Worker, wait_until


def pause(redis, workers, stop, delay):
    """Seconds from the signal to the first chunk of the next owner. Removes the victim."""
    id = submit(redis, workers[0].model, {"prompt": "Once upon a time,", "ignore_eos": True})
    wait_for_chunk(redis, id)
    victim = wait_until(lambda: next((each for each in workers if each.presence().running), None))
    time.sleep(delay)  # The overview has just changed, so this is the age of the lease.
    start = time.perf_counter()
    victim.process.send_signal(stop)
    victim.process.wait()
    workers.remove(victim)
    # After SIGTERM the next owner may be publishing already, and the pause then reads too long.
    wait_for_chunk(redis, id, after=redis.xlen(stream(id)))
    seconds = time.perf_counter() - start
    fcall(redis, "cancel", id)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()
    with contextlib.ExitStack() as running:
        folder = running.enter_context(tempfile.TemporaryDirectory())
        server = running.enter_context(RedisServer(folder, *DURABLE))
        workers = []
        for stop in (signal.SIGKILL, signal.SIGTERM):
            pauses = []
            for trial in range(options.trials):
                while len(workers) < 2:
                    workers.append(running.enter_context(Worker(server, options.model)))
                pauses.append(pause(server.redis, workers, stop, trial / options.trials))
            print(f"{stop.name}: {', '.join(f'{seconds:.2f} s' for seconds in pauses)}")


if __name__ == "__main__":
    main()
