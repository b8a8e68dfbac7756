"""Loading what our own engine needs to take images."""

import logging
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tokenspool.schemas.errors import first_line
from tokenspool.schemas.settings import EngineSettings
from tokenspool.worker.models.decoder import Decoder
from tokenspool.worker.models.files.checkpoint import Checkpoint
from tokenspool.worker.models.interface import Model
from tokenspool.worker.models.vision.kinds import KINDS
from tokenspool.worker.resources import background_threads, usable_cores

if TYPE_CHECKING:
    from tokenspool.worker.engine.native.images.encoder import ImageEncoder

log = logging.getLogger(__name__)

TOWER_BYTES = 2 * 2**30  # Set aside on a GPU for the tower's activations.
NICENESS = 5  # Streams hardly slow down for an image, and a busy worker still gets to it.


class LoadedVision(NamedTuple):
    encoder: "ImageEncoder | None" = None
    block: int = 0  # If an image's tokens must be in one step, the most that it has.
    refusal: str | None = None  # Why a model that has a tower takes no images here.


def load_vision(
    checkpoint: Checkpoint, model: Model, tokenizer: Any, settings: EngineSettings
) -> LoadedVision:
    """A model whose tower cannot be loaded still serves text."""
    if getattr(checkpoint.config, "vision_config", None) is None:
        return LoadedVision()
    if settings.no_images:
        return LoadedVision(refusal="the worker was started with --no-images")
    if (kind := checkpoint.config.model_type) not in KINDS or not isinstance(model, Decoder):
        return LoadedVision(refusal=f"it runs only the text of this {kind} model")
    try:
        return _load(checkpoint, model, tokenizer, settings.threads or usable_cores())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # transformers' own code may raise anything.
        refusal = f"the vision tower cannot be loaded: {first_line(error)}"
        log.warning("Jobs with images will fail, because %s", refusal)
        return LoadedVision(refusal=refusal)


def _load(checkpoint: Checkpoint, model: Decoder, tokenizer: Any, cores: int) -> LoadedVision:
    from tokenspool.worker.engine.native.images.encoder import ImageEncoder
    from tokenspool.worker.models.vision.tower import Tower  # Slow to import.

    def spell(id: int) -> str:
        if not (token := tokenizer.convert_ids_to_tokens(id)):
            raise ValueError(f"config.json names the token {id}, which the tokenizer lacks")
        return str(token)

    kernels, threads = model.kernels, background_threads(cores, "tower", NICENESS)
    # On a CPU, PyTorch is quicker in 16 bits only with AMX.
    dtype = kernels.dtype if getattr(kernels, "amx", False) else kernels.activations
    tower = Tower(checkpoint, spell, kernels.device, dtype, threads)
    at_once = min(cores + 1, 8)  # While some are in the tower, the next are resized.
    encoder = ImageEncoder(tower, background_threads(at_once, "images", NICENESS), at_once)
    return LoadedVision(encoder, tower.kind.block)
