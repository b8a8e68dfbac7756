"""What taking turns costs: jobs a second from a long queue, with and without groups.

    python -m benchmarks.fleet.groups

The engine is the stand-in. A producer submits a job for each that ends, so the queue stays as long.
"""

import itertools
import statistics

from benchmarks.delivery import BACKLOG, NO_GROUPS, fresh_redis, submit, throughput

GROUPS = 10_000


def main():
    with fresh_redis() as plain, fresh_redis() as grouped:
        sides = {plain: NO_GROUPS, grouped: itertools.cycle(map(str, range(GROUPS)))}
        for server, groups in sides.items():
            submit(server.redis, BACKLOG, groups)
        assert grouped.redis.zcard(*grouped.redis.keys("tokenspool:turns:*")) == GROUPS
        rounds = [
            [throughput(server, BACKLOG, groups) for server, groups in sides.items()]
            for _ in range(7)
        ]
    without, within = map(statistics.median, zip(*rounds, strict=True))
    print(f"jobs a second with {BACKLOG:,} queued: {without:,.0f} with no group")
    print(f"in {GROUPS:,} groups: {within:,.0f}, which is {within / without:.0%} of that")


if __name__ == "__main__":
    main()
