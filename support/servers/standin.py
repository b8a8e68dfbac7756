"""A server with vLLM's routes and no model: what is left is the cost of speaking to one.

    python -m support.servers.standin MODEL [--max-num-seqs N] [--step-seconds S] --port PORT

Each token is a function of the one before it, so an output shows any token that was repeated or
skipped. Like vLLM on a GPU, it dies of a request with over 1,024 allowed ids or biases. It also
dies of a prompt that starts with POISON.
"""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

from aiohttp import web
from tokenizers import Tokenizer

from support.checkpoints import POISON
from support.servers.real import Server, VllmServer

WORDS = range(1000, 9000)  # Whole characters only, in SmolLM2's vocabulary.


def following(token):
    return WORDS[(token * 31 + 7) % 7919]


def output_after(token, count):
    """What a job whose prompt ends with `token` must get."""
    return [token := following(token) for _ in range(count)]


class StandInServer(VllmServer):
    def __init__(self, folder, model, slots=1024, step_seconds=0):
        options = "--max-num-seqs", slots, "--step-seconds", step_seconds
        Server.__init__(self, folder, [sys.executable, "-m", __name__, model, *options])


class Routes:
    def __init__(self, options):
        self._options, self._slots = options, asyncio.Semaphore(options.max_num_seqs)
        self._tokenizer = Tokenizer.from_file(str(Path(options.model) / "tokenizer.json"))
        self._accepted = self._running = self._steps = 0

    async def health(self, _):
        return web.Response()

    async def models(self, _):
        return web.json_response({"data": [{"id": self._options.model, "max_model_len": 8192}]})

    async def metrics(self, _):
        values = {
            "num_requests_running": self._running,
            "num_requests_waiting": self._accepted - self._running,
            "iteration_tokens_total_count": self._steps,
        }
        lines = (f'vllm:{name}{{engine="0"}} {value}\n' for name, value in values.items())
        return web.Response(text="".join(lines))

    async def tokenize(self, request):
        text = (await request.json())["prompt"]
        return web.json_response({"tokens": self._tokenizer.encode(text).ids})

    async def detokenize(self, request):
        tokens = (await request.json())["tokens"]
        return web.json_response({"prompt": self._tokenizer.decode(tokens)})

    async def completions(self, request):
        body = await request.json()
        longest = max(len(body["allowed_token_ids"] or ()), len(body["logit_bias"] or ()))
        if longest > 1024 or body["prompt"][0] == POISON:
            os._exit(1)
        self._accepted += 1
        try:
            async with self._slots:
                self._running += 1
                try:
                    return await self._generate(request, body)
                finally:
                    self._running -= 1
        finally:
            self._accepted -= 1

    async def _generate(self, request, body):
        token, count = body["prompt"][-1], body["max_tokens"]
        if not body.get("stream"):
            await self._step()
            token = (body["allowed_token_ids"] or [following(token)])[0]
            return web.json_response({"choices": [_scored(token, body["logprobs"] or 0)]})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        # An event for each token, as long as vLLM's.
        head = {"id": "cmpl-" + "0" * 16, "object": "text_completion", "created": 2**31}
        choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": "$END"}
        choice |= {"stop_reason": None, "prompt_token_ids": None, "token_ids": ["$ID"]}
        event = json.dumps(head | {"model": "org/" + "m" * 30, "choices": [choice]})
        event = f"data: {event}\n\n".replace('"$END"', "%s").replace('"$ID"', "%d").encode()
        for left in reversed(range(count)):
            await self._step()
            token = following(token)
            if body["logprobs"] is None:
                await response.write(event % (b"null" if left else b'"length"', token))
            else:
                scored = _scored(token, body["logprobs"]) | {
                    "finish_reason": None if left else "length"
                }
                await response.write(f"data: {json.dumps({'choices': [scored]})}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _step(self):
        await asyncio.sleep(self._options.step_seconds)
        self._steps += 1


def _scored(token, top):
    listed = {f"token_id:{each}": -9.0 for each in (token, *WORDS[:top])}
    return {"token_ids": [token], "logprobs": {"top_logprobs": [listed]}}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-num-seqs", type=int, default=1024)
    parser.add_argument("--step-seconds", type=float, default=0)
    options, _ = parser.parse_known_args()
    routes, application = Routes(options), web.Application(client_max_size=2**24)
    application.add_routes(
        [
            web.get("/health", routes.health),
            web.get("/metrics", routes.metrics),
            web.get("/v1/models", routes.models),
            web.post("/tokenize", routes.tokenize),
            web.post("/detokenize", routes.detokenize),
            web.post("/v1/completions", routes.completions),
        ]
    )
    place = {"host": options.host, "port": options.port, "backlog": 2048}
    web.run_app(application, **place, access_log=None, handler_cancellation=True)


if __name__ == "__main__":
    main()
