"""The arguments that both ciphers take."""

import numpy as np

from encdb.crypto.keys import Key


def as_pixels(pixels: np.ndarray) -> np.ndarray:
    """A contiguous, read-only view, so that each kernel is compiled for one type. Kernels check no bounds."""
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8:
        raise TypeError(f"pixels are a uint8 array, not {getattr(pixels, 'dtype', type(pixels).__name__)}")
    if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.size == 0:
        raise ValueError(f"pixels are height x width x 3, with no empty side; got shape {pixels.shape}")
    view = np.ascontiguousarray(pixels).view()
    view.flags.writeable = False
    return view


def subkey(key: Key | bytes, cipher: str) -> bytes:
    return (key if isinstance(key, Key) else Key.from_bytes(key)).derive(f"perceptual/{cipher}")
