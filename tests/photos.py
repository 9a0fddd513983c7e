"""Generated photos, and an extractor that needs no model."""

from io import BytesIO

import numpy as np
from PIL import Image

from encdb.extractors import Extractor
from encdb.extractors.projection import unit


def picture(seed, size=(160, 120)):
    """Coloured tiles: distinct for each seed, with corners for SIFT and ORB, and unlike its own mirror image."""
    tiles = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(tiles).resize(size, Image.Resampling.NEAREST)


def saved(image, format="JPEG", **options):
    out = BytesIO()
    image.save(out, format, **options)
    return out.getvalue()


def photo(seed, size=(160, 120)):
    return saved(picture(seed, size))


def difference(one, other):
    """The mean difference of two images' pixels, out of 255."""
    assert one.size == other.size
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


class Swatch(Extractor):
    """The picture at 8 x 8 pixels."""

    name = "swatch"
    dim = 192

    def prepare(self, image):
        return np.asarray(image.resize((8, 8), Image.Resampling.BOX), np.float32).ravel() - 127.5

    def embed(self, prepared):
        return unit(np.stack(prepared))
