"""The native engine's operations, whose kernels `--kernels` chooses among."""

from typing import Literal, get_args

from tokenspool.schemas.errors import SetupError

Operation = Literal[
    "lookup",
    "matmul",
    "gate",
    "norm",
    "rope",
    "attention",
    "recurrence",
    "routing",
    "experts",
    "lora",
    "penalties",
    "sampling",
    "logprobs",
]
Source = Literal["own", "library"]
Choices = dict[Operation, Source]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)


def read_choices(text: str | None) -> Choices:
    """From `attention=library,matmul=own`. `all` stands for every operation that is not named."""
    sources: dict[str, Source] = {"own": "own", "library": "library"}
    given: dict[str, Source] = {}
    for item in filter(str.strip, (text or "").split(",")):
        name, _, source = (each.strip() for each in item.partition("="))
        if name not in (*OPERATIONS, "all"):
            known = ", ".join(OPERATIONS)
            raise SetupError(
                f"--kernels: no operation is named {name!r}; there are {known} and all"
            )
        if source not in sources:
            raise SetupError(f"--kernels: {item.strip()!r} must be {name}=own or {name}=library")
        if given.setdefault(name, sources[source]) != source:
            raise SetupError(f"--kernels: {name} cannot be both own and library")
    chosen = {each: given.get(each, given.get("all")) for each in OPERATIONS}
    return {each: source for each, source in chosen.items() if source}
