"""Extractors turn images into vectors. Importing this package loads neither torch nor OpenCV."""

from encdb.extractors.base import Extractor, Features
from encdb.extractors.images import ImageSource, decode, read_image
from encdb.extractors.registry import available, build, restore

__all__ = ["Extractor", "Features", "ImageSource", "available", "build", "decode", "read_image", "restore"]
