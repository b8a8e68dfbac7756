"""How a worker runs its model. Producers know these too, to pass them to a private worker."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class EngineSettings(BaseModel):
    """Each is a flag and a variable: `step_tokens`, `--step-tokens`, `TOKENSPOOL_STEP_TOKENS`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    revision: str | None = Field(default=None, description="The model's branch, tag or commit.")
    trust_remote_code: bool = Field(default=False, description="Run code that comes with a model.")
    response_template: str | None = Field(
        default=None, description="A JSON file that tells how to parse tool calls and thinking."
    )
    device: str = Field(
        default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu or cuda:N."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="The type of the weights and the KV cache."
    )
    backend: Literal["auto", "reference", "c", "triton"] = Field(
        default="auto", description="Which kernels run the model."
    )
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
        default=None, ge=1, description="Jobs run at once; by default 64, or set by a GPU's memory."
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
