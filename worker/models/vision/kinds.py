"""What differs between families: the text that stands for an image, and how the tower is called.

transformers' own processors know that text too. But most of them cannot be made without their
video half, which needs torchvision. So we take only their image half.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

Processed = Mapping[str, Any]  # What the image processor has made of one image.
Piece = dict[str, Tensor]  # The arguments of one call of `get_image_features`.


class Placeholder(NamedTuple):
    text: str  # For the prompt. It has the image token once for each row of embeddings.
    grid: tuple[int, int] | None = None  # With M-RoPE, how many of those lie down and across.


class Kind:
    options: ClassVar[dict[str, object]] = {}  # For the image processor.
    block = 0  # If an image's tokens all see each other, the most that it has.

    def __init__(self, config: Any, processor: Any, spell: Callable[[int], str]) -> None:
        """`spell` gives the text of a token id."""
        self._config, self._processor, self._spell = config, processor, spell
        self.token = spell(config.image_token_id)

    @property
    def marker(self) -> str:
        """What the chat template writes for an image."""
        return self.token

    def placeholder(self, processed: Processed) -> Placeholder:
        raise NotImplementedError

    def pieces(self, processed: Processed) -> list[Piece]:
        """The parts that go through the tower by themselves."""
        raise NotImplementedError


class SmolVlm(Kind):
    """An image is cut into tiles, and is followed by a small copy of the whole."""

    options: ClassVar = {"return_row_col_info": True}

    def placeholder(self, processed: Processed) -> Placeholder:
        vision, edge = self._config.vision_config, "<fake_token_around_image>"
        side = vision.image_size // vision.patch_size // self._config.scale_factor
        tile = self.token * side**2
        rows, columns = (range(1, int(processed[name][0][0]) + 1) for name in ("rows", "cols"))
        lines = ["".join(f"{edge}<row_{r}_col_{c}>{tile}" for c in columns) + "\n" for r in rows]
        return Placeholder("".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}")

    def pieces(self, processed: Processed) -> list[Piece]:
        names = [name for name in ("pixel_values", "pixel_attention_mask") if name in processed]
        tiles = zip(*(processed[name].split(1, dim=1) for name in names), strict=True)
        return [dict(zip(names, each, strict=True)) for each in tiles]


class Gemma3(Kind):
    options: ClassVar = {"do_pan_and_scan": False}

    @property
    def block(self) -> int:  # type: ignore[override]
        return int(self._config.mm_tokens_per_image)

    @property
    def marker(self) -> str:
        return self._spell(self._config.boi_token_index)

    def placeholder(self, processed: Processed) -> Placeholder:
        closing = self._spell(self._config.eoi_token_index)
        return Placeholder(f"\n\n{self.marker}{self.token * self.block}{closing}\n\n")

    def pieces(self, processed: Processed) -> list[Piece]:
        return [{"pixel_values": processed["pixel_values"]}]


class Gemma4(Kind):
    @property
    def block(self) -> int:  # type: ignore[override]
        whole = self._config.text_config.use_bidirectional_attention == "vision"
        return int(self._processor.max_soft_tokens) if whole else 0

    def placeholder(self, processed: Processed) -> Placeholder:
        opening, closing = map(self._spell, (self._config.boi_token_id, self._config.eoi_token_id))
        tokens = int(processed["num_soft_tokens_per_image"][0])
        return Placeholder(f"{opening}{self.token * tokens}{closing}")

    def pieces(self, processed: Processed) -> list[Piece]:
        return [{name: processed[name] for name in ("pixel_values", "image_position_ids")}]


class QwenVl(Kind):
    def placeholder(self, processed: Processed) -> Placeholder:
        _, down, across = (processed["image_grid_thw"][0] // self._processor.merge_size).tolist()
        return Placeholder(self.token * (down * across), (down, across))

    def pieces(self, processed: Processed) -> list[Piece]:
        return [{name: processed[name] for name in ("pixel_values", "image_grid_thw")}]


# By `model_type`.
KINDS: dict[str, type[Kind]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlm),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenVl),
}
