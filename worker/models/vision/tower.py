"""A checkpoint's image processor and vision tower, without its decoder."""

import copy
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor
from transformers import MODEL_MAPPING, AutoImageProcessor

from tokenspool.schemas.errors import SetupError
from tokenspool.worker.models.files.checkpoint import Checkpoint
from tokenspool.worker.models.files.lora import LoraFiles, place_of
from tokenspool.worker.models.hooked_lora import HookedLora, Updates, applying
from tokenspool.worker.models.vision.kinds import KINDS, Piece, Processed
from tokenspool.worker.models.vision.spread import Spread

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
_NOT_FOR_IMAGES = "language_model", "text_model", "audio_tower", "embed_audio"


class Tower:
    """Any thread may call it. Each image goes through alone, so no other can move its bits."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        spell: Callable[[int], str],
        device: torch.device,
        dtype: torch.dtype,
        cores: Executor,
    ) -> None:
        """On a CPU, the work is shared among the threads of `cores`."""
        folders = checkpoint.folder, checkpoint.weights_folder
        having = [at for at in folders if any((at / name).exists() for name in PROCESSOR_FILES)]
        if not having:
            raise SetupError(f"the model has no {PROCESSOR_FILES[0]}")
        # With torchvision installed it would take that, and such a worker would see other pixels.
        self._processor = AutoImageProcessor.from_pretrained(having[0], backend="pil")
        self.kind = KINDS[checkpoint.config.model_type](checkpoint.config, self._processor, spell)
        self._model = _load(checkpoint, dtype).to(device)
        self._device, self._dtype, self._cores = device, dtype, cores
        self._hooks = HookedLora(self._model)
        self._own_updates = self.updates_of(checkpoint.lora) if checkpoint.lora else {}
        self._one_at_a_time = threading.Lock()
        # So that the decoder's steps do not queue behind an image.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def process(self, picture: Image.Image) -> Processed:
        """Raises ValueError for a shape that the model cannot take."""
        options = {"return_tensors": "pt", "input_data_format": "channels_first"}
        pixels = np.asarray(picture).transpose(2, 0, 1)
        processed: Processed = self._processor([[pixels]], **options, **self.kind.options)
        return processed

    def updates_of(self, files: LoraFiles) -> Updates:
        """An adapter's part in the tower. Raises SetupError if that does not fit."""
        others = files.modules.keys() - files.of_decoder()
        return self._hooks.read(files, (each for each in others if "audio" not in each))

    def embed(
        self, processed: Processed, updates: Updates | None = None
    ) -> npt.NDArray[np.float32]:
        """[1 + more, tokens, hidden], as `ImageRows.embeddings`."""
        pieces = self.kind.pieces(processed)
        run = partial(self._run, self._own_updates if updates is None else updates)
        if self._stream:
            with self._one_at_a_time, torch.cuda.stream(self._stream):
                self._stream.wait_stream(torch.cuda.default_stream(self._device))
                return torch.cat([*map(run, pieces)], dim=1).float().cpu().numpy()
        parts = self._cores.map(run, pieces) if len(pieces) > 1 else [run(pieces[0], spread=True)]
        return torch.cat([*parts], dim=1).float().numpy()

    @torch.inference_mode()
    def _run(self, updates: Updates, piece: Piece, spread: bool = False) -> Tensor:
        inputs = {
            name: each.to(self._device, self._dtype if each.is_floating_point() else None)
            for name, each in piece.items()
        }
        with applying(updates), Spread(self._cores) if spread else nullcontext():
            output = self._model.get_image_features(**inputs, return_dict=True)
        layers = output.pooler_output, *(output.get("deepstack_features") or ())
        return torch.stack([torch.cat([*each]) for each in layers])


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(checkpoint.config)
    for each in config, config.get_text_config():  # It describes the decoder.
        vars(each).pop("quantization_config", None)
    whole: Any = MODEL_MAPPING[type(config)]

    def without_decoder(self: Any, config: Any) -> None:
        whole.__init__(self, config)  # With no memory behind it yet.
        for name in _NOT_FOR_IMAGES:
            if hasattr(self, name):
                setattr(self, name, None)
        self._keys_to_ignore_on_load_unexpected = {*_NOT_FOR_IMAGES, "lm_head", "mtp"}

    # transformers finds a checkpoint's older names for its tensors by the name of the class.
    body = {"__init__": without_decoder, "__module__": whole.__module__}
    only_tower: Any = type(whole.__name__, (whole,), body)
    model, report = only_tower.from_pretrained(
        checkpoint.weights_folder,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers.
        raise SetupError(f"the checkpoint has no plain tensor named {min(missing)}")
    parts = tuple(f"{name}." for name, _ in model.named_children())
    if unused := [each for each in report["unexpected_keys"] if place_of(each).startswith(parts)]:
        raise SetupError(f"the tower has no place for {min(unused)}; it cannot be quantised")
    if lora := checkpoint.lora:
        own = {place_of(name): name for name in model.state_dict()}
        places = {place_of(name): name for name in lora.replacements}
        replaced = {own[at]: lora.replacement(places[at]) for at in own.keys() & places.keys()}
        model.load_state_dict(replaced, strict=False)
    return model.eval()
