"""msgpack as the format uses it."""

from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np


def packer() -> Callable[[Any], bytes]:
    """`pack`, quicker for many values, and for one thread."""
    # File names that are not UTF-8 reach Python with lone surrogates, and must come back the same.
    return msgpack.Packer(unicode_errors="surrogatepass").pack


def pack(value: Any) -> bytes:
    return packer()(value)


def unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass")


def pack_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    return pack({name: [array.dtype.str, array.shape, array.tobytes()] for name, array in arrays.items()})


def unpack_arrays(data: bytes | memoryview) -> dict[str, np.ndarray]:
    return {name: np.frombuffer(raw, dtype).reshape(shape) for name, (dtype, shape, raw) in unpack(data).items()}
