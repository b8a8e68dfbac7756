"""Attaching to a vLLM or llama.cpp server, or starting one. Of the model, no weights are read."""

import asyncio
import logging
import os
import resource
import secrets
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.settings import VLLM_FLAGS, EngineSettings, variable
from tokenspool.worker.engine.remote.checks import SAMPLE, words_among
from tokenspool.worker.engine.remote.engine import RemoteEngine
from tokenspool.worker.engine.remote.http import Http
from tokenspool.worker.engine.remote.link import Checked, Link
from tokenspool.worker.engine.remote.llama_cpp import LlamaCpp
from tokenspool.worker.engine.remote.process import ServerProcess
from tokenspool.worker.engine.remote.server import Expected
from tokenspool.worker.engine.remote.vllm import Vllm
from tokenspool.worker.handoff import Profile
from tokenspool.worker.models.files.description import (
    eos_ids,
    fingerprint,
    read_config,
    read_generation_config,
)
from tokenspool.worker.text.pieces import Pieces
from tokenspool.worker.text.plan import Planner
from tokenspool.worker.text.prompts.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

# By `--engine`: its class, and the variable from which such a server reads its key.
SERVERS: dict[str, tuple[type[Vllm | LlamaCpp], str]] = {
    "vllm": (Vllm, "VLLM_API_KEY"),
    "llama.cpp": (LlamaCpp, "LLAMA_API_KEY"),
}
VLLM_SERVE = (
    "vllm serve {model} --host 127.0.0.1 --port {port} --max-logprobs 100"
    " --enable-prompt-tokens-details --disable-uvicorn-access-log"
)


def load_remote(
    model: str,
    folder: Path,
    name: str,
    settings: EngineSettings,
    response_template: dict[str, Any] | None,
    step_timeout: float,
) -> tuple[RemoteEngine, Planner, Profile]:
    warn_of_unused(settings)
    config = read_any_config(model, folder)
    tokenizer = load_tokenizer(folder, settings.trust_remote_code, config.model_type)
    sizes = config.get_text_config()
    vocabulary = getattr(sizes, "vocab_size", None) or len(tokenizer)
    pieces = Pieces(tokenizer.backend_tokenizer, vocabulary)
    expected = Expected(
        names=(model, name),
        pieces=pieces.spelled,
        words=words_among(pieces.spelled, pieces.special),
        hidden_size=getattr(sizes, "hidden_size", None),
        sample=(SAMPLE, tokenizer.encode(SAMPLE, add_special_tokens=False)),
    )

    _allow_many_connections()
    loop = asyncio.new_event_loop()
    link, checked = loop.run_until_complete(connect(model, settings, expected, step_timeout))
    context = settings.context or checked.description.context
    engine = RemoteEngine(loop, link, checked, settings.max_jobs)
    recommended = read_generation_config(folder)
    planner = Planner(
        tokenizer, eos_ids(config, recommended), vocabulary, context, response_template, recommended
    )
    facts = f"{settings.engine}, {checked.description.identity}, revision {settings.revision}"
    profile = Profile(
        fingerprint=fingerprint({folder: []}, settings.trust_remote_code, facts),
        dtype="not reported",
        device="remote",
        backend=settings.engine,
        max_jobs=engine.load().max_jobs,
        context=context,
        kv_tokens=context,  # All that we know is that one whole context fits.
        chat_template=bool(tokenizer.chat_template),
    )
    return engine, planner, profile


def warn_of_unused(settings: EngineSettings) -> None:
    for setting in settings.unused:
        flag = "--" + setting.replace("_", "-")
        log.warning("%s is for our own engine, and has no effect on %s", flag, settings.engine)


def read_any_config(model: str, folder: Path) -> Any:
    """A server may run a family that transformers lacks. We need only a few common fields."""
    with suppress(OSError):
        fields, _ = PreTrainedConfig.get_config_dict(folder)
        if fields and fields.get("model_type") not in CONFIG_MAPPING:
            fields |= fields.get("text_config") or {}
            wanted = fields.keys() & {
                "vocab_size",
                "hidden_size",
                "eos_token_id",
                "max_position_embeddings",
            }
            return PreTrainedConfig(**{key: fields[key] for key in wanted})
    return read_config(model, folder, trust_remote_code=False)


async def connect(
    model: str,
    settings: EngineSettings,
    expected: Expected,
    timeout: float,
    make_link: Callable[..., Link] = Link,
) -> tuple[Link, Checked]:
    kind, key_variable = SERVERS[settings.engine]
    key, process = os.environ.get(variable("engine_api_key"), "").strip(), None
    if settings.engine_url is None:
        # Every user of this host can reach loopback, and so can a page in their browser.
        key = key or secrets.token_hex(16)
        process = ServerProcess(_command(settings), model, {key_variable: key})
    http = Http(settings.engine_url or "", key, len(expected.pieces), kind.keep_alive)
    link = make_link(kind(http, expected), http, expected, process, timeout)
    try:
        checked = await link.connect()
        if (asked := settings.context) and asked > (context := checked.description.context):
            raise SetupError(f"--context {asked} is more than the {context} tokens of {link}")
    except SetupError:
        await http.close()
        if process:
            process.stop()
        raise
    return link, checked


def _command(settings: EngineSettings) -> list[str]:
    if settings.engine_command:
        return shlex.split(settings.engine_command)
    given = settings.model_dump(exclude_defaults=True)
    flags = [f"{flag}={given[name]}" for name, flag in VLLM_FLAGS.items() if name in given]
    return [*VLLM_SERVE.split(), *flags, *["--trust-remote-code"] * settings.trust_remote_code]


def _allow_many_connections() -> None:
    """Each running job has a connection, and the usual soft limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS calls the hard limit infinite, and refuses that.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))
