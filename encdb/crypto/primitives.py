"""Key derivation and keyed randomness."""

import math
import os
from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

KEY_BYTES = 32
_DIRECT_BYTES = 4096  # up to here, asking the OS is quicker than setting up a cipher


def derive(secret: bytes, context: bytes) -> bytes:
    """A 32-byte key for one purpose: HMAC-SHA-256 of `context` under a uniformly random `secret`."""
    mac = hmac.HMAC(secret, hashes.SHA256())
    mac.update(context)
    return mac.finalize()


def block_permutation(key: bytes) -> Callable[[np.ndarray], np.ndarray]:
    """AES of each 16 bytes of a contiguous array: a pseudorandom function of many inputs in one call."""
    cipher = Cipher(algorithms.AES(key), modes.ECB())

    def permute(blocks: np.ndarray) -> np.ndarray:
        output = cipher.encryptor().update(blocks.reshape(-1).view(np.uint8).data)
        return np.frombuffer(output, blocks.dtype).reshape(blocks.shape)

    return permute


def _counter_mode(key: bytes) -> CipherContext:
    return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()


class Stream:
    """AES-CTR randomness: repeatable on any machine under `key`, and fresh from the OS without one."""

    def __init__(self, key: bytes | None = None) -> None:
        self._encryptor = _counter_mode(key) if key else None

    def integers(self, dtype: str, *shape: int) -> np.ndarray:
        """Uniform over the whole range of a little-endian `dtype` such as "<u4". Read-only."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._encryptor is None and size > _DIRECT_BYTES:
            self._encryptor = _counter_mode(os.urandom(KEY_BYTES))
        drawn = self._encryptor.update(bytes(size)) if self._encryptor else os.urandom(size)
        return np.frombuffer(drawn, dtype).reshape(shape)

    def uniform(self, *shape: int) -> np.ndarray:
        """Float64 in [-1, 1)."""
        return self.integers("<i4", *shape) * 2.0**-31

    def permutation(self, size: int) -> np.ndarray:
        return np.argsort(self.integers("<u8", size), kind="stable")
