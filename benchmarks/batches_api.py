"""Whether a batch outlives its gateway, and whether the gateway's memory grows with the file.

    python -m benchmarks.batches_api [LINES ...] [--prompt-bytes N]

A real Redis, a real worker whose engine is the stand-in, and the official `openai` client. One line
in a hundred is bad. Halfway through, the gateway is killed and another is started. Every line must
then be in the output or the error file once, with the right text.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

from support import standin
from support.batches import answers, create, jsonl, line, text_of, wait_for
from support.gateway import Gateway
from support.stack import Stack

TOKENS = 4
WAITING = {"timeout": 3600, "interval": 0.1}


def is_bad(number):
    return number % 100 == 0


def request(number, prompt_bytes):
    if not is_bad(number):
        prompt = f"{number} ".ljust(prompt_bytes, "x")
        return line(str(number), prompt=prompt, seed=number, max_tokens=TOKENS)
    kinds = [b'{"torn": ', line(str(number), prompt="Hi", top_p=7), line(str(number), model="typo")]
    return kinds[number // 100 % 3]


def peak_mebibytes(gateway):
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def check(output, errors, count):
    numbers = range(1, count + 1)
    texts = sorted((int(answer["custom_id"]), text_of(answer)) for answer in output)
    assert texts == [(n, standin.text(n, TOKENS)) for n in numbers if not is_bad(n)]
    failed = [int(re.match(r"line (\d+)", each["error"]["message"])[1]) for each in errors]
    assert sorted(failed) == list(filter(is_bad, numbers))


def measure(folder, count, prompt_bytes):
    content = jsonl(request(number, prompt_bytes) for number in range(1, count + 1))
    with Stack(folder, "standin", command=standin.COMMAND, max_jobs=256) as stack:
        with Gateway(folder, redis=stack.url) as first:
            began = time.perf_counter()
            batch = create(first, content)
            half = wait_for(
                first, batch, lambda now: now.request_counts.completed > count / 2, **WAITING
            )
            assert half.status == "in_progress", "too few lines to kill the gateway in their midst"
            first_peak = peak_mebibytes(first)
        with Gateway(folder, redis=stack.url) as second:
            batch = wait_for(second, batch, **WAITING)
            seconds = time.perf_counter() - began
            assert batch.status == "completed"
            check(*answers(second, batch), count)
            second_peak = peak_mebibytes(second)
        assert not stack.redis.keys("tokenspool:job:*")
        redis = stack.redis.info("memory")["used_memory_peak"] / 2**20
    print(
        f"| {count:,} | {len(content) / 2**20:.0f} MiB | {seconds:.0f} s "
        f"| {first_peak:.0f} MiB | {second_peak:.0f} MiB | {redis:.0f} MiB |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("lines", nargs="*", type=int, default=[5_000, 50_000])
    parser.add_argument("--prompt-bytes", type=int, default=4000)
    flags = parser.parse_args()
    print("| Lines | File | Time | First gateway | Second gateway | Redis |\n" + "|---" * 6 + "|")
    for count in flags.lines:
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), count, flags.prompt_bytes)
