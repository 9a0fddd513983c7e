"""Key derivation and keyed randomness."""

import os

import numpy as np
from cryptography.hazmat.primitives import hashes, hmac
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

KEY_BYTES = 32


def derive(secret: bytes, context: bytes) -> bytes:
    """A 32-byte key for one purpose: HMAC-SHA-256 of `context` under a uniformly random `secret`."""
    mac = hmac.HMAC(secret, hashes.SHA256())
    mac.update(context)
    return mac.finalize()


def permute_blocks(key: bytes, blocks: np.ndarray) -> np.ndarray:
    """AES of each 16 bytes of a contiguous array: a pseudorandom function of many inputs in one call."""
    encryptor = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
    output = encryptor.update(blocks.reshape(-1).view(np.uint8).data)
    return np.frombuffer(output, blocks.dtype).reshape(blocks.shape)


class Stream:
    """AES-CTR randomness: repeatable on any machine under `key`, and fresh from the OS without one."""

    def __init__(self, key: bytes | None = None) -> None:
        self._encryptor = Cipher(algorithms.AES(key or os.urandom(KEY_BYTES)), modes.CTR(bytes(16))).encryptor()

    def integers(self, dtype: str, *shape: int) -> np.ndarray:
        """Uniform over the whole range of a little-endian `dtype` such as "<u4". Read-only."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.frombuffer(self._encryptor.update(bytes(size)), dtype).reshape(shape)

    def uniform(self, *shape: int) -> np.ndarray:
        """Float64 in [-1, 1)."""
        return self.integers("<i4", *shape) * 2.0**-31

    def permutation(self, size: int) -> np.ndarray:
        return np.argsort(self.integers("<u8", size), kind="stable")
