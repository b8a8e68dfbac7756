"""/openapi.json. Routes read their own bodies, to bound them first, so FastAPI cannot see those."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import models_json_schema

from tokenspool.producer.anthropic.request import CountTokensRequest, MessagesRequest
from tokenspool.producer.gateway.batches.parameters import FilePage, NewBatch, Page, Upload
from tokenspool.producer.gateway.routes.job_lists import JobPage, UsageQuery
from tokenspool.producer.gateway.routes.jobs import NewJob
from tokenspool.producer.gateway.routes.responses import Retrieval
from tokenspool.producer.gateway.routes.tokens import DetokenizeRequest, TokenizeRequest
from tokenspool.producer.openai.chat import ChatRequest
from tokenspool.producer.openai.completions import CompletionRequest
from tokenspool.producer.openai.decisions import DecisionsRequest
from tokenspool.producer.openai.dialect import Dialect
from tokenspool.producer.openai.embeddings import EmbeddingsRequest
from tokenspool.producer.openai.request import JOB_FIELDS
from tokenspool.producer.openai.rerank import RerankRequest
from tokenspool.producer.openai.responses.request import ResponsesRequest
from tokenspool.schemas.job import REASONING_FIELDS, TOOL_FIELDS
from tokenspool.schemas.ledger.reports import CheckedFilters
from tokenspool.schemas.pooling import KINDS
from tokenspool.schemas.submission import OPTION_NAMES, SubmitOptions

Schema = dict[str, Any]

# Both by the name of the route's function.
_BODIES: dict[str, type[BaseModel]] = {
    "create_chat_completion": ChatRequest,
    "create_completion": CompletionRequest,
    "create_decision": DecisionsRequest,
    "create_embeddings": EmbeddingsRequest,
    "rerank": RerankRequest,
    "create_response": ResponsesRequest,
    "count_input_tokens": ResponsesRequest,
    "create_message": MessagesRequest,
    "count_message_tokens": CountTokensRequest,
    "tokenize": TokenizeRequest,
    "detokenize": DetokenizeRequest,
    "submit_job": NewJob,
    "upload_file": Upload,
    "create_batch": NewBatch,
}
_QUERIES: dict[str, type[BaseModel]] = {
    "get_response": Retrieval,
    "list_input_items": Page,
    "list_files": FilePage,
    "list_batches": Page,
    "list_jobs": JobPage,
    "cancel_jobs": CheckedFilters,
    "retry_jobs": CheckedFilters,
    "get_usage": UsageQuery,
}
# The parameters that a body takes besides those that its class declares.
_UNDECLARED: dict[type[BaseModel], tuple[str, ...]] = {
    ChatRequest: (*JOB_FIELDS, *OPTION_NAMES, *TOOL_FIELDS, *REASONING_FIELDS),
    CompletionRequest: (*JOB_FIELDS, *OPTION_NAMES),
    EmbeddingsRequest: OPTION_NAMES,
    RerankRequest: OPTION_NAMES,
    NewJob: (*(name for kind in KINDS.values() for name in kind.model_fields), *OPTION_NAMES),
}
_REFERENCE = "#/components/schemas/{model}"
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["type", "message"],
            "properties": {
                **{name: {"type": "string"} for name in ("type", "message", "code")},
                "param": {"type": ["string", "null"]},
            },
        }
    },
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe(app: FastAPI) -> Schema:
    """FastAPI's own list of the routes, with what each of them takes."""
    paths = {
        path: {method: _operation(each) for method, each in operations.items()}
        for path, operations in app.openapi()["paths"].items()
    }
    components = {"schemas": _bodies() | {"Error": _ERROR}, "securitySchemes": _KEYS}
    security: list[Schema] = [{name: []} for name in _KEYS]
    info = {"title": "tokenspool", "version": version("tokenspool")}
    return app.openapi() | {
        "info": info,
        "paths": paths,
        "components": components,
        "security": security,
    }


def _operation(given: Schema) -> Schema:
    name = given["operationId"]
    error = {"description": "An error.", "content": _content("Error")}
    answers = {status: each for status, each in given["responses"].items() if status != "422"}
    operation = given | {"responses": answers | {"default": error}}
    if body := _BODIES.get(name):
        media = "multipart/form-data" if body is Upload else "application/json"
        operation["requestBody"] = {"required": True, "content": _content(body.__name__, media)}
    if query := _QUERIES.get(name):
        properties = query.model_json_schema()["properties"].items()
        listed = [{"name": key, "in": "query", "schema": each} for key, each in properties]
        operation["parameters"] = [*given.get("parameters", ()), *listed]
    return operation


def _content(schema: str, media: str = "application/json") -> Schema:
    return {media: {"schema": {"$ref": _REFERENCE.format(model=schema)}}}


def _bodies() -> dict[str, Schema]:
    models: list[type[BaseModel]] = [*dict.fromkeys(_BODIES.values()), *KINDS.values()]
    _, found = models_json_schema(
        [(each, "validation") for each in models], ref_template=_REFERENCE
    )
    schemas: dict[str, Schema] = found["$defs"]
    known = {
        **schemas["ChatRequest"]["properties"],
        **schemas.pop("RerankJob")["properties"],
        **schemas.pop("EmbedJob")["properties"],
        **schemas.pop("Job")["properties"],
        "kind": {"enum": [*KINDS]},
        **TypeAdapter(SubmitOptions).json_schema()["properties"],
    }
    known["stop"] = {"anyOf": [{"type": "string"}, known["stop"]]}
    known["priority"]["anyOf"].append({"type": "integer"})
    for body in models[: -len(KINDS)]:
        schema = schemas[body.__name__]
        schema.pop("description", None)  # A docstring, which is for those who read the source.
        schema["properties"] |= {name: known[name] for name in _undeclared(body)}
    schemas["Upload"]["properties"]["file"] = {"type": "string", "format": "binary"}
    schemas["Upload"]["required"] = ["file", "purpose"]
    del schemas["Upload"]["properties"]["filename"]  # It is the file's own.
    return schemas


def _undeclared(body: type[BaseModel]) -> Iterable[str]:
    if not issubclass(body, Dialect):
        return [name for name in _UNDECLARED.get(body, ()) if name not in body.model_fields]
    return [name for name in body.extras if name not in (*body.instead, *body.model_fields)]
