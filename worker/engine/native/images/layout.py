"""Where a sequence's images lie among its tokens, and what that changes in a step."""

from collections.abc import Sequence

import numpy as np

from tokenspool.worker.engine.interface import Image
from tokenspool.worker.engine.native.step import Floats, StepImages
from tokenspool.worker.kernels.paging import PAGE_TOKENS
from tokenspool.worker.kernels.ragged import Ints, first_of_each, places_within


class Layout:
    """Its arrays have an item for each position up to the last image's end."""

    def __init__(self, images: Sequence[Image]) -> None:
        self.images, self.end = images, images[-1].positions[-1] + 1
        self.embeddings: dict[int, Floats] = {}  # Of the images that are about to be computed.
        self.digests = {image.positions[0]: image.digest for image in images}
        self.last_seen = np.arange(self.end, dtype=np.int32)
        # With M-RoPE an image takes only as many positions as its longer side has tokens, and all
        # its tokens have the first of them as their time. So later tokens are shifted back.
        self.shifts, self.last_shift = np.zeros(self.end, np.int32), 0
        for image in images:
            first, count = image.positions[0], len(image.positions)
            if image.whole:
                self.last_seen[first : first + count] = image.positions[-1]
            if image.grid:
                self.shifts[first : first + count] = self.last_shift - np.arange(count)
                self.last_shift += max(image.grid) - count
                self.shifts[first + count :] = self.last_shift

    def digests_in(self, page: int) -> bytes:
        """Of the images that begin in this page, each after its offset there."""
        places = ((divmod(at, PAGE_TOKENS), digest) for at, digest in self.digests.items())
        return b"".join(bytes([offset]) + digest for (own, offset), digest in places if own == page)

    def lacking_from(self, start: int) -> list[int]:
        """Which images need their embeddings, if it is computed from this position on."""
        reached = (at for at, image in enumerate(self.images) if image.positions[-1] >= start)
        return [at for at in reached if at not in self.embeddings]

    def take_embeddings(self, end: int) -> dict[int, Floats]:
        """For a span that ends here. Only those of images that go on past it are kept."""
        taken, images = self.embeddings, self.images
        self.embeddings = {at: own for at, own in taken.items() if images[at].positions[-1] >= end}
        return taken

    def end_of_span(self, end: int) -> int:
        """No span may end inside an image whose tokens see each other."""
        return int(self.last_seen[end - 1]) + 1 if 0 < end < self.end else end


def place_images(
    layouts: dict[int, Layout], starts: Ints, lengths: Ints
) -> tuple[Ints, StepImages | None]:
    """A step's RoPE positions, and its rows that come from images. `layouts` are by span."""
    positions = (np.repeat(starts, lengths) + places_within(lengths)).astype(np.int32)
    rope_positions, last_seen, first_rows = positions.copy(), positions, first_of_each(lengths)
    rows, embeddings, grids = [], [], []
    for span, layout in layouts.items():
        start, first_row = int(starts[span]), int(first_rows[span])
        end = start + int(lengths[span])
        within = max(min(end, layout.end) - start, 0)  # So many of its rows are in the arrays.
        rope_positions[first_row + within : first_row + end - start] += layout.last_shift
        at_hand = layout.take_embeddings(end)
        if not within:
            continue
        rope_positions[first_row : first_row + within] += layout.shifts[start : start + within]
        last_seen[first_row : first_row + within] = layout.last_seen[start : start + within]
        for at, image in enumerate(layout.images):
            low, high = np.searchsorted(image.positions, (start, end)).tolist()
            if low < high:
                rows.append(np.array(image.positions[low:high]) + (first_row - start))
                embeddings.append(at_hand[at][:, low:high])
                if image.grid:
                    offsets = np.stack(np.divmod(np.arange(low, high), image.grid[1]), axis=1)
                    grids.append(rope_positions[rows[-1], None] + offsets)
    if not rows:
        return rope_positions, None
    grid = np.concatenate(grids).astype(np.int32) if grids else None
    return rope_positions, StepImages(
        np.concatenate(rows), np.concatenate(embeddings, axis=1), grid, last_seen
    )
