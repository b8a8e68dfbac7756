"""How much longer ordinary streams take beside an abusive job than alone, on a real worker.

    python -m benchmarks.neighbours [--model MODEL] [--trials 3] [--only NAME]

While the streams run, the abusive job is submitted again whenever it ends. Its prompt is in the
prefix cache, as computing a new one is honest work. Exits with 1 if any slowdown is over 2.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from contextlib import contextmanager

from support.checkpoints import SMOL
from support.plain import fcall, follow, result, submit
from support.stack import Stack

MOST_SLOWDOWN = 2
STREAM = {"max_tokens": 96, "min_tokens": 96, "seed": 0}
STREAMS = [STREAM | {"prompt": f"Story {number}: once upon a time,"} for number in range(3)]
STREAMS.append(STREAM | {"prompt": "A list of words:", "regex": "[a-z ]+"})

LONG_PROMPT = "Once upon a time there was a little girl who loved the sea. " * 143 + "She saw a"
AMBIGUOUS = "start: e\ne: e e | CH\nCH: /[a-z]/"
NO_WAY_ON = 'start: "a" never\nnever: "b" never'


def abuses(words):
    """Each is a job, and the seconds after which its sender cancels it, if it does."""
    scoring = {"prompt": LONG_PROMPT, "candidates": words}
    return {
        "candidates": (scoring, None),
        "cancelled candidates": (scoring, 0.05),
        "ambiguous grammar": ({"prompt": "a", "grammar": AMBIGUOUS, "min_tokens": 1000}, None),
        "failing grammar": ({"prompt": LONG_PROMPT, "grammar": NO_WAY_ON}, None),
    }


def one_token_words(model):
    from support.oracle import tokenizer

    words = map(tokenizer(model).decode, range(1000, 10_000))
    return [word for word in words if word[0] == " " and word[1:].isalpha()][:1024]


def time_streams(stack):
    start = time.perf_counter()
    ids = [submit(stack.redis, stack.model, job) for job in STREAMS]
    texts = [result(stack.redis, id)["text"] for id in ids]
    return time.perf_counter() - start, texts


@contextmanager
def abusing(stack, job, cancel_after):
    """Keeps one such job in the worker. Yields the ids of those that it has submitted."""
    ids, done = [], threading.Event()

    def keep_submitting():
        while not done.is_set():
            ids.append(submit(stack.redis, stack.model, job))
            if done.wait(cancel_after or 0) or cancel_after:
                fcall(stack.redis, "cancel", ids[-1])
            follow(stack.redis, ids[-1], timeout=600)

    sender = threading.Thread(target=keep_submitting)
    sender.start()
    time.sleep(1)  # An ambiguous grammar gets slower with each token.
    try:
        yield ids
    finally:
        done.set()
        fcall(stack.redis, "cancel", ids[-1])
        sender.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--only", help="The name of one abusive job.")
    options = parser.parse_args()
    jobs, slowdowns = abuses(one_token_words(options.model)), []
    print("| Beside | Alone | Beside it | Slowdown | Abusive jobs sent |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, Stack(folder, options.model) as stack:
        _, expected = time_streams(stack)
        for name in [options.only] if options.only else jobs:
            alone, beside, sent = [], [], 0
            for _ in range(options.trials):
                warming = {"prompt": LONG_PROMPT, "max_tokens": 1}
                result(stack.redis, submit(stack.redis, stack.model, warming))
                alone.append(time_streams(stack)[0])
                with abusing(stack, *jobs[name]) as ids:
                    seconds, texts = time_streams(stack)
                assert texts == expected
                beside.append(seconds)
                sent += len(ids)
            alone, beside = statistics.median(alone), statistics.median(beside)
            slowdowns.append(beside / alone)
            row = f"{alone:.2f} s | {beside:.2f} s | {slowdowns[-1]:.2f} | {sent}"
            print(f"| {name} | {row} |", flush=True)
    sys.exit(max(slowdowns) > MOST_SLOWDOWN)


if __name__ == "__main__":
    main()
