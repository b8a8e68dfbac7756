"""Any other causal model, run by its transformers class with our paged attention inside."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from tokenspool.schemas.errors import SetupError, first_line
from tokenspool.worker.kernels.interface import Batch, Kernels
from tokenspool.worker.kernels.layers import Attention, Cache, Recurrence
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.reference.backend import ReferenceKernels
from tokenspool.worker.kernels.synthetic import batch_of
from tokenspool.worker.models.adapters import Adapters
from tokenspool.worker.models.cache_layout import Place, cache_layout
from tokenspool.worker.models.files.checkpoint import LAYER_KINDS, Checkpoint, context_of, window_of
from tokenspool.worker.models.files.lora import Replaced
from tokenspool.worker.models.hooked_lora import HookedLora, Updates, applying
from tokenspool.worker.models.interface import ImageRows
from tokenspool.worker.models.ranks import ALONE
from tokenspool.worker.models.tensors import refuse_unused


@dataclass(slots=True)
class PagedStep:
    """Travels down the model as a keyword argument. Each attention call takes the next place."""

    batches: Sequence[Batch]
    kernels: Kernels
    attentions: list[Attention]
    caches: list[Cache]  # For each layer, as `places` are.
    places: list[Place]
    calls: int = 0

    def next_layer(self, attention: Attention) -> tuple[Cache, Batch]:
        """The first step ever finds no caches. It records each layer's shape, and makes a page."""
        if self.calls == len(self.places):
            self.attentions.append(attention)
            self.caches.append(self.kernels.new_cache(attention, 1))
            self.places.append(Place(table=0, cache=self.calls))
        self.calls += 1
        return self.caches[self.calls - 1], self.batches[self.places[self.calls - 1].table]


class TransformersModel:
    capturable = False
    adapters: Adapters | None = None
    adapter_slots: Tensor

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, context: int | None = None
    ) -> None:
        # The probe is about the model, and `kernels` have yet to be checked.
        self.kernels: Kernels = ReferenceKernels(kernels.device, kernels.dtype)
        self.ranks = ALONE
        self.attentions: list[Attention] = []
        self.recurrences: list[Recurrence] = []
        self.caches: list[Cache] = []
        self._places: list[Place] = []
        self._layer_caches: list[Cache] = []
        self._updates: Updates = {}
        config = checkpoint.config.get_text_config()
        name = (checkpoint.config.architectures or [config.model_type])[0]
        try:
            _check_configuration(checkpoint)
            self._model = _load(checkpoint, kernels)
            self._probe()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A foreign architecture can fail in any way.
            raise SetupError(f"{name} is not supported: {first_line(error)}") from error
        if lora := checkpoint.lora:
            self._updates = HookedLora(self._model).read(lora, lora.of_decoder())
        self.kernels, self.context = kernels, context_of(config, context)
        self.layout = cache_layout(self.attentions, self.context)
        self._places = self.layout.places

    def reserve(self, pages: int, tokens: int, logit_rows: int, states: int = 1) -> None:
        self.caches = [self.kernels.new_cache(each, pages) for each in self.layout.caches]
        self._layer_caches = [
            self.layout.cache_of(layer, each, self.caches, self.kernels)
            for layer, each in enumerate(self.attentions)
        ]

    def forward(
        self,
        batches: Sequence[Batch],
        logit_rows: Tensor,
        rope_positions: Tensor | None = None,
        images: ImageRows | None = None,
    ) -> None:
        layers = self.attentions, self._layer_caches, self._places
        with applying(self._updates):
            # Some models scale or cap their logits after the head, so the model picks the rows.
            output = self._model(
                input_ids=batches[0].tokens[None].long(),
                position_ids=batches[0].positions[None].long(),
                logits_to_keep=logit_rows.long(),
                use_cache=False,
                paged_step=PagedStep(batches, self.kernels, *layers),
            )
        self._logits: Tensor = output.logits[0].float().contiguous()

    def logits(self, logit_rows: Tensor, images: ImageRows | None = None) -> Tensor:
        return self._logits

    @torch.inference_mode()
    def _probe(self) -> None:
        """Learn the layers' shapes, and check that paging gives what the model gives unaided.

        A sequence run in two steps comes out wrong if tokens meet anywhere but in attention, if
        positions come from anywhere but `position_ids`, or if the mask was more than causal.
        """
        device = self.kernels.device
        ids = torch.arange(PAGE_TOKENS, dtype=torch.int32, device=device)
        tokens = (ids * 37 + 11) % self._model.get_input_embeddings().weight.shape[0]
        self._model.set_attn_implementation("eager")
        expected = self._model(input_ids=tokens[None].long(), use_cache=False).logits[0].float()
        self._model.set_attn_implementation("tokenspool")

        def part(start: int, end: int) -> Tensor:
            batch = batch_of(self.kernels, self.attentions, [range(start, end)], [[0]])
            self.forward([replace(batch, tokens=tokens[start:end])], ids[: end - start])
            return self._logits

        part(0, 1)  # Attention is planned from the layers' shapes, which this step finds.
        actual = torch.cat([part(0, 9), part(9, PAGE_TOKENS)])
        self.vocabulary = actual.shape[1]

        error = ((actual - expected).std(1) / expected.std(1)).mean().item()
        if not self.attentions or not error < (1e-3 if self.kernels.dtype.itemsize == 4 else 0.1):
            raise ValueError(f"with paged attention its logits are off by {error:.1%}")


def _check_configuration(checkpoint: Checkpoint) -> None:
    config = checkpoint.config.get_text_config()
    if checkpoint.config.is_encoder_decoder or not getattr(config, "is_causal", True):
        raise ValueError("it is not a causal decoder")
    if others := set(getattr(config, "layer_types", None) or ()) - LAYER_KINDS:
        raise ValueError(f"it has layers of type {min(others)}")
    known: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(checkpoint.config), None)
    if known is not None and not known.is_backend_compatible():
        raise ValueError("its attention cannot be replaced")


def _load(checkpoint: Checkpoint, kernels: Kernels) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.weights_folder,
        dtype=kernels.dtype,
        use_safetensors=True,
        trust_remote_code=checkpoint.trust_remote_code,
        output_loading_info=True,
    )
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers.
        raise ValueError(f"the checkpoint has no tensor named {min(report['missing_keys'])}")
    refuse_unused(report["unexpected_keys"])
    if checkpoint.lora:
        replaced = Replaced(model.state_dict(), checkpoint.lora, checkpoint.tied)
        changed = {name: replaced[name].to(kernels.dtype) for name in replaced.changed}
        model.load_state_dict(changed, strict=False, assign=True)
    return model.to(kernels.device).eval()


def _configured_window(module: Any) -> int:
    """Some models apply their window only in the mask. But a `sliding_window` that is left in the
    configuration of a model that has no such setting means nothing, to transformers as to us."""
    kind = type(module.config)
    known = (
        hasattr(kind, "sliding_window") or "sliding_window" in inspect.signature(kind).parameters
    )
    return window_of(module.config, module.layer_idx) if known else 0


def _paged_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head_size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_step: PagedStep,
    scaling: float | None = None,
    softcap: float | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise ValueError("its attention has a mask of its own")
    if more.get("s_aux") is not None or more.get("position_bias") is not None:
        raise ValueError("its attention has sinks or a position bias")
    _, heads, tokens, size = query.shape
    window = more.get("sliding_window") or _configured_window(module)
    attention = Attention(heads, key.shape[1], size, scaling or size**-0.5, window, softcap or 0.0)
    kernels, (cache, batch) = paged_step.kernels, paged_step.next_layer(attention)

    value_size = value.shape[-1]  # Latent attention has smaller values than keys.
    qkv = torch.cat([query, key, functional.pad(value, (0, size - value_size))], dim=1)
    qkv = qkv[0].transpose(0, 1).flatten(1).to(kernels.activations).contiguous()
    out = qkv.new_empty(tokens, heads * size)
    kernels.rotate_and_store(qkv, attention, None, cache, batch)
    kernels.attend(qkv, attention, cache, batch, out)
    return out.view(1, tokens, heads, size)[..., :value_size].to(query.dtype), None


AttentionInterface.register("tokenspool", _paged_attention)
