"""vLLM's /tokenize and /detokenize. The gateway has no tokenizer, so each is a job for a worker."""

import asyncio
from typing import Any, ClassVar, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tokenspool.producer.gateway.access import access_of
from tokenspool.producer.gateway.answering import results_of
from tokenspool.producer.gateway.queue_client import QueueClient
from tokenspool.producer.gateway.transport import json_response, read_json
from tokenspool.producer.openai.dialect import Dialect
from tokenspool.producer.openai.request import Translation, jobs_of
from tokenspool.schemas.errors import InvalidJob
from tokenspool.schemas.job import Count, Many

Body = TypeVar("Body", bound=Dialect)


class TokenizeRequest(Dialect):
    extras = (
        *("add_special_tokens", "add_generation_prompt", "continue_final_message"),
        *("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"),
    )
    instead: ClassVar = {"content": 'use "prompt"', "text": 'use "prompt"'}

    prompt: str | None = None
    messages: Any = Field(default=None, description="As in a chat, in place of a prompt.")
    return_token_strs: bool = False

    def translate(self) -> Translation:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidJob('give either "prompt" or "messages"', field="prompt")
        if self.prompt is None:
            request = self.as_chat({"messages": self.messages})
        else:
            jobs = jobs_of(self.checked_extras(), [{"prompt": self.prompt}])
            request = Translation(self.model, jobs, {})
        request = request.only_tokenizing().including("prompt_token_ids")
        return request.including("prompt_pieces") if self.return_token_strs else request


class DetokenizeRequest(Dialect):
    extras = ()

    tokens: Many[Count]

    def translate(self) -> Translation:
        prompts = [{"prompt_token_ids": self.tokens, "echo": True}] if self.tokens else []
        return Translation(
            self.model, jobs_of(self.checked_extras(), prompts), {}
        ).only_tokenizing()


def token_routes(queue: QueueClient) -> APIRouter:
    router = APIRouter()

    async def read(http: Request, kind: type[Body]) -> Body:
        """vLLM's clients leave the model out, which will do where only one is served."""
        body = await read_json(http)
        if isinstance(body, dict) and not body.get("model"):
            models = await queue.models(access_of(http))
            body["model"] = models[0] if len(models) == 1 else None
        return await asyncio.to_thread(kind.read, body)

    @router.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        body = await read(http, TokenizeRequest)
        [result] = await results_of(http, queue, await asyncio.to_thread(body.translate))
        target = await queue.require(body.model, access_of(http))
        strings = [piece.decode(errors="backslashreplace") for piece in result.prompt_pieces or ()]
        tokenized = {
            "count": result.prompt_tokens,
            "max_model_len": (await queue.contexts()).get(target.model),
            "tokens": result.prompt_token_ids or [],
            "token_strs": strings if body.return_token_strs else None,
        }
        return json_response(tokenized)

    @router.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        body = await read(http, DetokenizeRequest)
        results = await results_of(http, queue, await asyncio.to_thread(body.translate))
        return json_response({"prompt": results[0].prompt if results else ""})

    return router
