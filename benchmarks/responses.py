"""What a long chain of stored responses costs, in time and in Redis's memory.

    python -m benchmarks.responses [TURNS] [--input-bytes N]

A real Redis, a real gateway, and a real worker whose engine is the stand-in. Each turn follows the
last by `previous_response_id`. The peer is a chat that sends the same conversation whole.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from support import standin
from support.gateway import Gateway
from support.stack import Stack

TOKENS = 32
REPORTS = 4


def timed(gateway, path, **body):
    began = time.perf_counter()
    answer = gateway.http.post(path, json={"model": "standin", "seed": 1} | body).raise_for_status()
    return answer.json(), 1000 * (time.perf_counter() - began)


def stored_bytes(redis):
    return sum(redis.memory_usage(key, samples=0) for key in redis.keys("tokenspool:response*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("turns", type=int, nargs="?", default=200)
    parser.add_argument("--input-bytes", type=int, default=1000)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Stack(Path(folder), "standin", command=standin.COMMAND) as stack,
        Gateway(Path(folder), redis=stack.url) as gateway,
    ):
        previous, messages, times, chat_times = None, [], [], []
        for turn in range(1, options.turns + 1):
            text = f"{turn} ".ljust(options.input_bytes, "x")
            messages.append({"role": "user", "content": text})
            body = {"input": text, "previous_response_id": previous, "max_output_tokens": TOKENS}
            response, spent = timed(gateway, "/v1/responses", **body)
            _, peer = timed(gateway, "/v1/chat/completions", messages=messages, max_tokens=TOKENS)
            previous, times, chat_times = response["id"], [*times, spent], [*chat_times, peer]
            messages.append({"role": "assistant", "content": standin.text(1, TOKENS)})
            if turn % (options.turns // REPORTS) == 0:
                size = sum(len(each["content"]) for each in messages)
                print(
                    f"turn {turn}: {size:,} bytes of text,"
                    f" {stored_bytes(stack.redis):,} in Redis;"
                    f" a turn takes {statistics.median(times[-9:]):.1f} ms,"
                    f" and as a chat {statistics.median(chat_times[-9:]):.1f} ms"
                )


if __name__ == "__main__":
    main()
