"""`run`, both clients and the gateway, each doing the same few jobs over and over.

Their first round is calm, and every later result must equal that round's. None is ever restarted.
"""

import asyncio
import contextlib
import itertools
import json
import signal
import sys
import threading
import time

import openai

from support.gateway import Gateway
from support.stack import Program, wait_until
from tokenspool import AsyncClient, Client

RUN = (sys.executable, "-m", "tokenspool", "run")
JOBS = 4
ROWS = 20_000  # More than `run` will get through.


class Users(contextlib.ExitStack):
    def __init__(self, folder, url, model, *, max_tokens, logprobs):
        super().__init__()
        self._url, self._model, self._logprobs = url, model, logprobs
        self._jobs = [
            {"prompt": f"User's job {seed}:", "seed": seed, "max_tokens": max_tokens}
            for seed in range(JOBS)
        ]
        self._results = {"Client": [], "AsyncClient": [], "gateway": []}
        self._errors, self._stopping = [], threading.Event()
        self.resent = 0  # Requests that the gateway could not take when they came.
        with contextlib.ExitStack() as started:
            self._start_run(folder, started)
            self.gateway = started.enter_context(Gateway(folder, redis=url))
            for work in (self._use_client, self._use_async_client, self._use_gateway):
                thread = threading.Thread(target=self._keep_errors, args=(work,), daemon=True)
                thread.start()
                started.callback(thread.join, 60)
            started.callback(self._stopping.set)
            self.wait_for_results()
            self.push(started.pop_all())

    def _start_run(self, folder, started):
        rows, self._output = folder / "rows.jsonl", folder / "results.jsonl"
        lines = (json.dumps(job) + "\n" for job in self._native_jobs())
        rows.write_text("".join(itertools.islice(lines, ROWS)))
        settings = {"output": self._output, "redis": self._url, "model": self._model, "window": 4}
        self._run = started.enter_context(Program(folder, (*RUN, rows), settings))

    def results(self):
        """Each user's so far, in order, as text and logprobs. Raises what has stopped any."""
        assert self._run.process.poll() is None, self._run.log()
        assert self.gateway.process.poll() is None, self.gateway.log()
        if self._errors:
            raise self._errors[0]
        lines = self._output.read_text().split("\n")[:-1] if self._output.exists() else []
        rows = [(row.get("text"), row.get("logprobs")) for row in map(json.loads, lines)]
        return {"run": rows} | {name: list(each) for name, each in self._results.items()}

    def wait_for_results(self):
        """Until each user has finished a job that it had not begun when this was called."""
        goals = {name: len(each) + JOBS + 1 for name, each in self.results().items()}
        wait_until(
            lambda: all(len(each) >= goals[name] for name, each in self.results().items()),
            interval=0.1,
        )

    def check(self):
        """Ends `run`. Returns how many results each user has had."""
        self.wait_for_results()
        results = self.results()
        self._run.process.send_signal(signal.SIGTERM)
        calm = results["Client"][:JOBS]
        assert len({text for text, _ in calm}) == JOBS
        for name, each in results.items():
            for index, result in enumerate(each):
                assert result == calm[index % JOBS], f"result {index} of {name} differs: {result}"
        return {name: len(each) for name, each in results.items()}

    def _keep_errors(self, work):
        try:
            work()
        except BaseException as error:
            self._errors.append(error)

    def _endless_jobs(self):
        return itertools.takewhile(
            lambda _: not self._stopping.is_set(), itertools.cycle(self._jobs)
        )

    def _native_jobs(self):
        return (job | {"logprobs": self._logprobs} for job in self._endless_jobs())

    def _record(self, name, parts):
        """`parts` are the text and the logprobs of each piece of one answer."""
        logprobs = [score for _, scores in parts for score in scores or ()]
        self._results[name].append(("".join(text for text, _ in parts), logprobs or None))

    def _use_client(self):
        with Client(self._url, self._model) as client:
            for job in self._native_jobs():
                chunks = client.submit(job).stream()
                self._record("Client", [(chunk.text, chunk.logprobs) for chunk in chunks])

    def _use_async_client(self):
        async def use():
            async with AsyncClient(self._url, self._model) as client:
                async for result in client.map(self._native_jobs(), window=JOBS):
                    self._record("AsyncClient", [(result.text, result.logprobs)])

        asyncio.run(use())

    def _use_gateway(self):
        extra = {"model": self._model, "stream": True, "logprobs": 0 if self._logprobs else None}
        for job in self._endless_jobs():
            while not (stream := self._request(job | extra)):
                time.sleep(0.2)
            choices = [event.choices[0] for event in stream]
            parts = [
                (each.text, each.logprobs and each.logprobs.token_logprobs) for each in choices
            ]
            self._record("gateway", parts)

    def _request(self, request):
        """None if the gateway cannot take the request now, and it is to be sent again."""
        try:
            return self.gateway.openai.completions.create(**request)
        except openai.APIStatusError as error:
            if error.status_code != 503:
                raise
            self.resent += 1
            return None
