"""From an image file's bytes to the RGB picture that a viewer would show."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tokenspool.schemas.bounds import MAX_IMAGE_PIXELS

# Pillow reads many more, some of them by running other programs.
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "AVIF", "TIFF", "BMP"
_TOO_LARGE = f"the limit is {MAX_IMAGE_PIXELS:,} pixels"

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit is lower.


class BadImage(ValueError):
    """Its message goes on from "the image"."""


def decode(data: bytes) -> Image.Image:
    """Raises BadImage. An image that is too large is refused by its header alone."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise BadImage(
                f"is too large: it has {image.width:,} by {image.height:,} pixels, and {_TOO_LARGE}"
            )
        # The further pictures in a camera's JPEG (MPO) are previews or depth maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise BadImage("has several pages or frames; send each as an image of its own")
        image.load()
        return _in_rgb(ImageOps.exif_transpose(image))
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"is too large: {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise BadImage(f"is truncated, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise BadImage(f"is truncated or damaged: {error!s:.200}") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it, and a scan would come out white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise BadImage("has 32 bits a sample, with no stated white; save it with 8 or 16")
    if image.has_transparency_data:  # On white, as transformers' processors have it.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
