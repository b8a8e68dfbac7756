"""RoPE as tables: what each position does to a head."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenspool.worker.kernels.layers import Rotation

# By `model_type`, for models that give an image's tokens a time, a row and a column as their
# position (M-RoPE): how many frequencies go by each of the three, unless config.json says.
_SECTIONS = {
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), (24, 20, 20)),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), (11, 11, 10)),
}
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


def rope_sections(config: Any) -> tuple[int, ...]:
    if config.model_type not in _SECTIONS:
        return ()
    return tuple(config.rope_parameters.get("mrope_section", _SECTIONS[config.model_type]))


class Turns:
    """Where in a RoPE table each row of a step finds its angles."""

    def __init__(self, positions: Tensor) -> None:
        self.rows = positions

    def rotation(self, rotation: Rotation) -> Rotation:
        return rotation


class TurnsInSpace(Turns):
    """With M-RoPE, a row takes its angles from three positions. So the step gets its own table."""

    def __init__(self, positions: Tensor, sections: tuple[int, ...]) -> None:
        """`positions` is [rows, 3]."""
        super().__init__(torch.arange(len(positions), dtype=torch.int32, device=positions.device))
        self._positions, self._sections = positions.long(), sections
        self._tables: dict[Tensor, Tensor] = {}

    def rotation(self, rotation: Rotation) -> Rotation:
        if (table := rotation.table) not in self._tables:
            # The frequencies go to the three in turns, and those that are left over to the time.
            axes = torch.zeros(table.shape[1] // 2, dtype=torch.int64, device=table.device)
            for axis in 1, 2:
                axes[axis : 3 * self._sections[axis] : 3] = axis
            self._tables[table] = table.gather(0, self._positions[:, axes.repeat(2)])
        return replace(rotation, table=self._tables[table])
