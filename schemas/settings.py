"""How a worker runs its model. Producers know these too, to pass them to a private worker."""

import shlex
from collections.abc import Mapping
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from tokenspool.schemas.bounds import MAX_ADAPTER_NAME
from tokenspool.schemas.errors import SetupError
from tokenspool.schemas.faults import invalid
from tokenspool.schemas.operations import read_choices

# The settings that `vllm serve` has too, with its flag for each.
VLLM_FLAGS = {
    "revision": "--revision",
    "dtype": "--dtype",
    "tensor_parallel": "--tensor-parallel-size",
    "context": "--max-model-len",
    "max_jobs": "--max-num-seqs",
    "step_tokens": "--max-num-batched-tokens",
    "memory_fraction": "--gpu-memory-utilization",
}
# The settings that only our own engine acts on.
_NATIVE_ONLY = (
    *("device", "dtype", "backend", "exact", "tensor_parallel", "threads"),
    *("step_tokens", "kv_tokens", "speculate", "memory_fraction", "kernels", "eager", "quantize"),
    *("lora", "lora_dir", "lora_memory", "base_model", "no_images"),
)


def variable(setting: str) -> str:
    return f"TOKENSPOOL_{setting.upper()}"


class Settings(BaseModel):
    """Each is a flag and a variable: `step_tokens`, `--step-tokens`, `TOKENSPOOL_STEP_TOKENS`.

    If a field has a `title`, its variable is named for that.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def read(cls, given: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise SetupError(invalid(error)) from None


class EngineSettings(Settings):
    engine: Literal["native", "vllm", "llama.cpp"] = Field(
        default="native", description="What computes the tokens: our own engine, or a server."
    )
    engine_url: str | None = Field(
        default=None,
        description="A server that is already running. TOKENSPOOL_ENGINE_API_KEY is its key.",
    )
    engine_command: str | None = Field(
        default=None,
        description="A server to start, watch and restart. {port} and {model} are filled in. "
        "For vLLM, by default `vllm serve`.",
    )
    revision: str | None = Field(default=None, description="The model's branch, tag or commit.")
    trust_remote_code: bool = Field(default=False, description="Run code that comes with a model.")
    response_template: str | None = Field(
        default=None, description="A JSON file that tells how to parse tool calls and thinking."
    )
    lora: list[str] = Field(
        default=[], description="Serve a LoRA adapter too: NAME=PATH_OR_REPO. Repeatable."
    )
    lora_dir: str | None = Field(
        default=None, description="Serve each folder in it as an adapter, new and changed ones too."
    )
    lora_memory: float | None = Field(
        default=None,
        gt=0,
        le=1e6,
        description="GiB for loaded adapters; by default 1, or 2 on a GPU.",
    )
    base_model: str | None = Field(
        default=None,
        description="If --model is an adapter: its base, in place of the one it names.",
    )
    no_images: bool = Field(default=False, description="Do not load the model's vision tower.")
    device: str = Field(
        default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu or cuda:N."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="The type of the weights and the KV cache."
    )
    quantize: Literal["int8", "int4"] | None = Field(
        default=None, description="On a CPU, quantise the model as it loads. Results change."
    )
    backend: Literal["auto", "reference", "c", "triton"] = Field(
        default="auto", description="Which kernels run the model."
    )
    kernels: str | None = Field(
        default=None,
        description="Choose kernels by hand, as in attention=library,matmul=own or all=library.",
    )
    eager: bool = Field(default=False, description="No graphs, no overlap and no tuning.")
    exact: bool = Field(default=False, description="On a GPU, the same bits whatever the batch.")
    tensor_parallel: int = Field(
        default=1, ge=1, le=64, description="Split the model over this many GPUs or CPU processes."
    )
    threads: int | None = Field(
        default=None, ge=1, description="CPU threads; by default, one per core that it may use."
    )
    context: int | None = Field(
        default=None, ge=2, description="The longest sequence; by default, all the model allows."
    )
    max_jobs: int | None = Field(
        default=None,
        ge=1,
        description="Jobs run at once; by default 64, or what a GPU or server can.",
    )
    step_tokens: int | None = Field(
        default=None, ge=1, description="Tokens per step; by default 384, or set by a GPU's memory."
    )
    kv_tokens: int | None = Field(
        default=None, ge=16, description="Tokens in the KV cache; by default, sized from memory."
    )
    speculate: int | None = Field(
        default=None,
        ge=0,
        description="The most tokens to draft for a job in one step; 0 for none. By default 16, "
        "wherever the bits are the same in any batch.",
    )
    memory_fraction: float = Field(
        default=0.9, gt=0, le=1, description="The share of a GPU's memory to use."
    )

    @property
    def starts_vllm(self) -> bool:
        """Whether the worker makes up the server's command, from these settings."""
        return self.engine == "vllm" and not (self.engine_url or self.engine_command)

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora or self.lora_dir)

    @property
    def named_adapters(self) -> dict[str, str]:
        return {name: source for name, _, source in (each.partition("=") for each in self.lora)}

    @property
    def unused(self) -> list[str]:
        """The settings that were given, and that the chosen engine never sees."""
        if self.engine == "native":
            return []
        given = self.model_dump(exclude_defaults=True)
        passed_on = VLLM_FLAGS if self.starts_vllm else ()
        return [name for name in _NATIVE_ONLY if name in given and name not in passed_on]

    @field_validator("lora")
    @classmethod
    def _each_has_a_name(cls, given: list[str]) -> list[str]:
        names: set[str] = set()
        for each in given:
            name, _, source = each.partition("=")
            if not (source and 0 < len(name) <= MAX_ADAPTER_NAME and name.isprintable()):
                raise SetupError(f"--lora takes NAME=PATH_OR_REPO, not {each!r:.200}")
            if name in names:
                raise SetupError(f"--lora names {name!r} twice")
            names.add(name)
        return given

    @field_validator("kernels")
    @classmethod
    def _names_operations(cls, kernels: str | None) -> str | None:
        read_choices(kernels)
        return kernels

    @field_validator("engine_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        """Clients of OpenAI's API are given a server's URL with /v1, so people paste that."""
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.username or parts.password:
            raise SetupError("--engine-url cannot hold a password; set TOKENSPOOL_ENGINE_API_KEY")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
            raise SetupError("--engine-url must be a URL such as http://localhost:8000")
        return url.rstrip("/").removesuffix("/v1")

    @field_validator("engine_command")
    @classmethod
    def _has_a_port(cls, command: str | None) -> str | None:
        if command is None:
            return None
        try:
            shlex.split(command)
        except ValueError as error:
            raise SetupError(f"--engine-command cannot be split into words: {error}") from None
        if "{port}" not in command:
            raise SetupError("--engine-command needs {port}, where the server is told its port")
        return command

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        if self.engine_url and self.engine_command:
            raise SetupError("give either --engine-url or --engine-command, not both")
        has_server = self.engine_url or self.engine_command
        if self.engine == "native" and has_server:
            flag = "--engine-url" if self.engine_url else "--engine-command"
            raise SetupError(f"{flag} needs --engine vllm or --engine llama.cpp")
        if self.engine not in ("native", "vllm") and not has_server:
            example = '--engine-command "llama-server -m MODEL.gguf --port {port}"'
            raise SetupError(f"--engine {self.engine} needs --engine-url, or {example}")
        # Without these, the results would not be what was asked for.
        if "exact" in self.unused:
            raise SetupError(f"--exact is for our own engine, and {self.engine} cannot promise it")
        if "quantize" in self.unused:
            raise SetupError(
                f"--quantize is for our own engine; give {self.engine} quantised files"
            )
        if {"lora", "lora_dir", "base_model"}.intersection(self.unused):
            raise SetupError(
                "--lora, --lora-dir and --base-model are for our own engine; jobs can use the"
                " adapters of a vLLM that is started with --enable-lora --lora-modules NAME=PATH"
            )
        if "dtype" in self.unused:
            raise SetupError("--dtype cannot reach this server; set the type where it is started")
        return self
