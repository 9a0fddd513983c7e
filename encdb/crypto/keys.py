"""The key that a user holds, and the subkeys that it gives one database."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import msgpack
import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from encdb.crypto import keyfile
from encdb.crypto.primitives import KEY_BYTES, block_permutation, derive
from encdb.errors import AccessError, IntegrityError, WrongKeyError
from encdb.lazy import cached_property

SCHEMES = ("sealed", "lwe", "aspe")
ROLES = ("search", "read")


class Secret:
    """Holds key material, and so refuses pickling and shows nothing when printed."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} is secret and cannot be pickled")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


@dataclass(frozen=True, repr=False, eq=False)
class Keyring(Secret):
    """One database's subkeys. A grant's ring has None for those that it was not given."""

    database: bytes
    scheme: str
    check: bytes
    verify: bytes
    index: bytes
    records: bytes
    images: bytes | None
    signing: bytes | None

    @cached_property
    def _signer(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.require_owner())

    @cached_property
    def fingerprint(self) -> Callable[[np.ndarray], np.ndarray]:
        return block_permutation(derive(self.records, b"ids"))

    def require_owner(self) -> bytes:
        if self.signing is None:
            raise AccessError("this key is a grant; only the owner's key can change the database or make grants")
        return self.signing

    def sign(self, message: bytes) -> bytes:
        return self._signer.sign(message)

    def image_key(self, salt: bytes) -> bytes:
        if self.images is None:
            raise AccessError("a search grant cannot open images; pass key= from the owner's image_keys()")
        return derive(self.images, salt)

    def grant(self, role: str) -> Key:
        if role not in ROLES:
            raise ValueError(f"a grant is 'search' or 'read', not {role!r}")
        self.require_owner()
        return Key(replace(self, signing=None, images=self.images if role == "read" else None))


def verify_signature(verify_key: bytes, signature: bytes, message: bytes) -> None:
    try:
        Ed25519PublicKey.from_public_bytes(verify_key).verify(signature, message)
    except InvalidSignature, ValueError:
        raise IntegrityError("the database's root is damaged or was altered: its signature does not hold") from None


class Key(Secret):
    """A master key, or a grant on one database. Make one with `generate`, `load` or `from_bytes`."""

    def __init__(self, secret: bytes | Keyring) -> None:
        if not isinstance(secret, Keyring) and not (isinstance(secret, bytes) and len(secret) == KEY_BYTES):
            raise TypeError("a password or a path is not a key; use Key.generate, Key.load or Key.from_bytes")
        self._secret = secret

    @classmethod
    def generate(cls) -> Key:
        return cls(os.urandom(KEY_BYTES))

    @classmethod
    def from_bytes(cls, secret: bytes) -> Key:
        """A key from 32 random bytes, or from what `to_bytes` returned. A password is not a key."""
        if not isinstance(secret, bytes | bytearray | memoryview):
            raise TypeError(f"a key is made from bytes, not {type(secret).__name__}")
        if len(secret := bytes(secret)) == KEY_BYTES:
            return cls(secret)
        try:
            fields: Any = msgpack.unpackb(secret)
            return cls(Keyring(**fields, signing=None))
        except ValueError, TypeError:
            raise ValueError(f"a key is {KEY_BYTES} random bytes or an exported grant; got {len(secret)}") from None

    def to_bytes(self) -> bytes:
        """The secret itself, for a secret manager."""
        if isinstance(self._secret, bytes):
            return self._secret
        names = ("database", "scheme", "check", "verify", "index", "records", "images")
        return msgpack.packb({name: getattr(self._secret, name) for name in names})

    @classmethod
    def load(cls, path: str | os.PathLike[str], passphrase: str | None = None) -> Key:
        """Read a key file. Raises `WrongKeyError` for a wrong or missing passphrase."""
        return cls.from_bytes(keyfile.read(path, passphrase))

    def save(self, path: str | os.PathLike[str], passphrase: str | None = None) -> None:
        """Write a key file, durably and with mode 0600. Raises `FileExistsError` rather than replace a file."""
        keyfile.write(path, self.to_bytes(), passphrase)

    @staticmethod
    def needs_passphrase(path: str | os.PathLike[str]) -> bool:
        return keyfile.is_locked(path)

    @staticmethod
    def change_passphrase(path: str | os.PathLike[str], old: str | None, new: str | None) -> None:
        """Rewrite a key file atomically under another passphrase. The key itself stays the same."""
        keyfile.write(path, keyfile.read(path, old), new, overwrite=True)

    @property
    def role(self) -> str:
        """What the key may do: "owner", "read" or "search"."""
        if isinstance(self._secret, bytes):
            return "owner"
        return "read" if self._secret.images else "search"

    def derive(self, label: str) -> bytes:
        """32 bytes for the purpose that `label` names."""
        if not isinstance(self._secret, bytes):
            raise AccessError("this key is a grant on one database; a master key is needed here")
        return derive(self._secret, b"encdb/1/" + label.encode())

    def keyring(self, database: bytes, scheme: str) -> Keyring:
        check, index, records, images, signing = (
            self.derive(f"{purpose}/{scheme}/{database.hex()}")
            for purpose in ("check", "index", "records", "images", "signing")
        )
        verify = Ed25519PrivateKey.from_private_bytes(signing).public_key().public_bytes_raw()
        return Keyring(database, scheme, check, verify, index, records, images, signing)

    def unlock(self, database: bytes, check: bytes) -> Keyring:
        """The ring whose key check is `check`. The scheme is not stored in the clear, so each is tried."""
        secret = self._secret
        for ring in [secret] if isinstance(secret, Keyring) else (self.keyring(database, each) for each in SCHEMES):
            if (ring.database, ring.check) == (database, check):
                return ring
        raise WrongKeyError("this key does not open the database: it is another key, or the database was rotated")
