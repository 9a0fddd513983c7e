"""AES-256-GCM under a key derived afresh from random bytes, so that no fork or restore can repeat a nonce.

A sealed message is a 20-byte salt, a 4-byte counter, the ciphertext and a 16-byte tag.
"""

import os
from collections.abc import Iterable, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from encdb.crypto.keys import Secret
from encdb.crypto.primitives import derive
from encdb.errors import IntegrityError

_SALT, _HEAD = 20, 24
OVERHEAD = _HEAD + 16
_PAGE, _PAGE_HEADER = 4096, 16


def padded_size(size: int) -> int:
    """The size class of a sealed block: within an eighth, and past 2 KB filling LMDB's pages exactly."""
    unit, spare = (128, 0) if size <= 1920 else (_PAGE, _PAGE_HEADER)
    units = -(-(size + spare) // unit)
    step = 1 << max(0, units.bit_length() - 4)
    return -(-units // step) * step * unit - spare


class Sealer(Secret):
    """Seals under one key. `context` is authenticated with every message, and names its database and kind."""

    def __init__(self, key: bytes, context: bytes) -> None:
        self._key, self._context = key, context

    def seal_each(self, messages: Iterable[bytes]) -> list[bytes]:
        """Messages sealed one by one, unpadded. They share a salt, which shows that they were sealed together."""
        salt = os.urandom(_SALT)
        cipher = AESGCM(derive(self._key, salt))
        heads = ((salt + number.to_bytes(4, "little"), message) for number, message in enumerate(messages))
        return [head + cipher.encrypt(head[-12:], message, self._context) for head, message in heads]

    def unseal_each(self, messages: Sequence[bytes]) -> list[bytes]:
        ciphers = {salt: AESGCM(derive(self._key, salt)) for salt in {message[:_SALT] for message in messages}}
        try:
            return [
                ciphers[message[:_SALT]].decrypt(message[12:_HEAD], memoryview(message)[_HEAD:], self._context)
                for message in messages
            ]
        except InvalidTag, ValueError:
            raise IntegrityError("sealed data is damaged, altered or from another database") from None

    def seal(self, *parts: bytes | memoryview) -> bytes:
        """The parts joined, padded to a size class and sealed."""
        size = sum(map(len, parts))
        padding = bytes(padded_size(size + 4 + OVERHEAD) - (size + 4 + OVERHEAD))
        return self.seal_each([b"".join((*parts, padding, size.to_bytes(4, "little")))])[0]

    def unseal(self, block: bytes) -> memoryview:
        (padded,) = self.unseal_each([block])
        return memoryview(padded)[: int.from_bytes(padded[-4:], "little")]
