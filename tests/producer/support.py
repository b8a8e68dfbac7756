"""Job files, and the command as a process of its own."""

import json
import signal
import subprocess
import sys
from pathlib import Path

from support.stack import clean_environment

COMMAND = (sys.executable, "-m", "tokenspool")

# A shell's `&` ignores SIGINT. Children would inherit that, and never hear a test's Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def spawn(*arguments, env=(), **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = clean_environment(**dict(env))
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=environment, **pipes | options)


def job_ids(redis):
    prefix = b"tokenspool:job:"
    return {key.removeprefix(prefix).decode() for key in redis.keys(prefix + b"*")}


def queued(server, model="fast"):
    overview = server.overview().get(model)
    return sum(overview.queued.values()) if overview else 0


def endings(server):
    """How many jobs have run to their end: the ledger then sets two keys to expire."""
    return server.redis.info("commandstats")["cmdstat_pexpireat"]["calls"] / 2
