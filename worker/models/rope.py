"""RoPE as tables: what each position does to a head."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ROPE_TYPES = ("default", *ROPE_INIT_FUNCTIONS)


def rope_table(config: Any, head_size: int, context: int, layer_type: str | None = None) -> Tensor:
    """`layer_type` is for a configuration that has parameters for each kind of layer."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] == "default":
        turned = int(head_size * rope.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, turned, 2, dtype=torch.float32) / turned
        frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    # The angles are rounded to float32, as in training. Their sines are taken in float64, so that
    # the table's bits do not depend on how torch splits the work between threads.
    angles = (torch.arange(context, dtype=torch.float32)[:, None] * frequencies).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).float()
