"""A service that hears of each job's end. Start several, and they share the work.

    python examples/notify.py redis://localhost:6379

Give each job `notify="orders"` in Python, `"notify": "orders"` at /jobs, or `NOTIFY orders`.
"""

import sys

from tokenspool import Client, JobFailed, UnknownJob

with Client(sys.argv[1]) as client:
    consumer = client.consumer("orders", group="printer")
    for notice in consumer.notices():
        job = client.job(notice.id)
        try:
            print(repr(job.id), notice.finish_reason, repr(job.result().text), flush=True)
        except JobFailed as failure:  # It stays in Redis, for `tokenspool retry`.
            print(repr(job.id), "failed:", failure.code, flush=True)
        except UnknownJob:
            print(repr(job.id), "was released by somebody else", flush=True)
        consumer.ack(notice)  # If we die before this, another consumer gets the notice.
