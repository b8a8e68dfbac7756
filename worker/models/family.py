"""What a family declares: which models it reads, and which of their settings it understands."""

import dataclasses
from collections.abc import Callable, Mapping, Set
from typing import Any

from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.files.checkpoint import LAYER_KINDS
from tokenspool.worker.models.reader import Reader
from tokenspool.worker.models.rope import ROPE_TYPES

# Every family uses these.
COMMON_SETTINGS = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "layer_types"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"),
    *("max_position_embeddings", "rope_parameters", "tie_word_embeddings", "dtype", "eos_token_id"),
}
HARMLESS_SETTINGS = {
    *("initializer_range", "attention_dropout", "pretraining_tp"),  # For training.
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),  # The same.
    *("use_cache", "output_hidden_states", "return_dict", "chunk_size_feed_forward"),
    *("architectures", "transformers_version", "id2label", "label2id", "problem_type"),
    *("bos_token_id", "pad_token_id"),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Family:
    build: Callable[[Reader], Decoder]
    model_types: Set[str]
    settings: Set[str]  # That `build` uses, besides the common ones.
    # Settings of which `build` knows only one value.
    fixed: Mapping[str, object] = dataclasses.field(default_factory=lambda: {"hidden_act": "silu"})
    layer_types: Set[str] = frozenset(LAYER_KINDS)
    wrappers: Set[str] = frozenset()  # Multimodal models that may have one of these for text.
    accepts: Callable[[Any], bool] = lambda config: True  # Any other condition.

    def understands(self, config: Any) -> bool:
        """Whether `build` does all that a text model's configuration asks.

        Only the settings that transformers declares count. It ignores any other in config.json.
        """
        known = {*COMMON_SETTINGS, *HARMLESS_SETTINGS, *self.settings, *self.fixed}
        unknown = [each for each in dataclasses.fields(config) if each.name not in known]
        return (
            all(getattr(config, each.name) == each.default for each in unknown)
            and all(getattr(config, name) == value for name, value in self.fixed.items())
            and set(getattr(config, "layer_types", None) or ()) <= self.layer_types
            and getattr(config, "is_causal", True)
            and self._understands_rope(config.rope_parameters)
            and self.accepts(config)
        )

    def _understands_rope(self, rope: dict[str, Any]) -> bool:
        if "rope_type" not in rope:  # There are parameters for each kind of layer.
            kinds = [each for each in rope.values() if isinstance(each, dict)]
            return bool(kinds) and all(map(self._understands_rope, kinds))
        whole = rope.get("partial_rotary_factor", 1) == 1
        return rope["rope_type"] in ROPE_TYPES and (
            whole or "partial_rotary_factor" in self.settings
        )
