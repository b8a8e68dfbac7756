"""Adapters for modules that transformers runs: a vision tower, or a model that is not native."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.models.files.lora import LoraFiles, place_of

Updates = Mapping[nn.Module, tuple[Tensor, Tensor]]  # Each module's A and B.

# Threads may run the same modules at once, each with its own adapter.
_active: ContextVar[Updates | None] = ContextVar("updates", default=None)


class HookedLora:
    def __init__(self, root: nn.Module) -> None:
        kinds = nn.Linear, nn.Embedding, Conv1D
        self._modules = {
            place_of(name): each for name, each in root.named_modules() if isinstance(each, kinds)
        }
        for each in self._modules.values():
            each.register_forward_hook(_add_update)

    def read(self, files: LoraFiles, modules: Iterable[str]) -> Updates:
        """Raises SetupError unless each of the adapter's `modules` is here, with its shape."""
        updates: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        for name in modules:
            if (module := self._modules.get(place_of(name))) is None:
                raise SetupError(f"the adapter changes {name}, which its base does not have")
            weight = module.get_parameter("weight")
            outputs, inputs = weight.shape if isinstance(module, nn.Linear) else weight.mT.shape
            a, b, _ = files.factors_of(name, outputs, inputs)
            updates[module] = a.to(weight, copy=True), b.to(weight)
        return updates


@contextmanager
def applying(updates: Updates) -> Iterator[None]:
    """In this thread, the modules add these to their outputs."""
    before = _active.set(updates)
    try:
        yield
    finally:
        _active.reset(before)


def _add_update(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if (updates := _active.get()) is None or module not in updates:
        return output
    (a, b), x = updates[module], arguments[0]
    if isinstance(module, nn.Embedding):
        return output + a.T[x] @ b.T * getattr(module, "embed_scale", 1)
    return output + x @ a.T @ b.T
