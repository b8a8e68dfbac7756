"""What it means for each operation to run on library kernels in place of ours."""

from collections.abc import Set
from typing import NamedTuple

import torch

from tokenspool.schemas.operations import Choices, Operation
from tokenspool.worker.kernels.library.backend import LibraryKernels


class Fallback(NamedTuple):
    methods: tuple[str, ...]  # Of the back end.
    cost: str
    capturable: bool = True  # If it reads a step's data on the host, no graph can hold it.
    same_bits: bool = False  # As ours, which a worker that takes a job over may have.


_UNFUSED = "several launches for each of ours"
FALLBACKS: dict[Operation, Fallback] = {
    "lookup": Fallback(("look_up",), _UNFUSED, same_bits=True),
    "matmul": Fallback(("multiply",), "quantised weights go through float32 in every step"),
    "gate": Fallback(("apply_gate", "sigmoid_gate", "activate"), _UNFUSED),
    "norm": Fallback(("add_rms_norm", "add_layer_norm", "pool"), _UNFUSED),
    "rope": Fallback(("rotate_and_store",), _UNFUSED),
    "attention": Fallback(
        ("attend", "plan_attention", "attend_whole"),
        "every context is copied in every layer",
        capturable=False,
    ),
    "recurrence": Fallback(("recur",), "launches for each token in every layer", capturable=False),
    "routing": Fallback(("route", "mix_experts"), _UNFUSED),
    "experts": Fallback(
        ("grouped_multiply",), "launches for each expert, unless in bfloat16", capturable=False
    ),
    "lora": Fallback(("add_lora",), "launches for each adapter in every matmul", capturable=False),
    "penalties": Fallback(
        ("process_logits", "record_samples"), "launches for each job", capturable=False
    ),
    "sampling": Fallback(("sample",), "a sort of the vocabulary for each job", capturable=False),
    "logprobs": Fallback(("score",), "a sort of the vocabulary for alternatives", capturable=False),
}


class MixedKernels(LibraryKernels):
    """A back end that overrides the library's methods, and can hand each operation back."""

    def __init__(self, device: torch.device, dtype: torch.dtype, choices: Choices) -> None:
        super().__init__(device, dtype)
        self.choices = choices  # Those that were made by hand.
        self.use_library({each for each, source in choices.items() if source == "library"})

    @property
    def capturable(self) -> bool:
        return all(FALLBACKS[each].capturable for each in self.library)

    def use_library(self, operations: Set[Operation]) -> None:
        """From now on, these and no others run on the library's kernels."""
        self.library = operations
        for operation, fallback in FALLBACKS.items():
            for method in fallback.methods:
                vars(self).pop(method, None)
                if operation in operations:
                    setattr(self, method, getattr(super(), method))
