"""Key files: one line of JSON, with the secret sealed under an Argon2id passphrase if there is one."""

import json
import os
import stat
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from encdb.crypto.primitives import KEY_BYTES, derive
from encdb.errors import FormatVersionError, IntegrityError, WrongKeyError
from encdb.paths import StrPath, mode_at

VERSION = 1
COST = {"memory_cost": 1 << 16, "iterations": 3, "lanes": 4}  # RFC 9106's second choice; memory is in KiB
MAX_COST = {"memory_cost": 1 << 21, "iterations": 16, "lanes": 16}
MAX_FILE_BYTES = 1 << 14
NONCE = bytes(12)  # each wrapping key comes from a fresh salt and is used once


def _checksum(fields: dict[str, Any]) -> str:
    """Tells a damaged file from a wrong passphrase. It authenticates nothing."""
    return derive(b"encdb key file", json.dumps(fields, sort_keys=True).encode())[:8].hex()


def _cipher(passphrase: str, salt: bytes, cost: dict[str, int]) -> AESGCM:
    if not isinstance(passphrase, str):
        raise TypeError(f"a passphrase is a str, not {type(passphrase).__name__}")
    # Keyboards and systems differ in how they compose accents.
    text = unicodedata.normalize("NFKC", passphrase).encode(errors="surrogateescape")
    memory, iterations, lanes = (cost[name] for name in COST)
    return AESGCM(
        Argon2id(salt=salt, length=KEY_BYTES, memory_cost=memory, iterations=iterations, lanes=lanes).derive(text)
    )


def _place_new(draft: str, target: Path) -> None:
    try:
        os.link(draft, target)
    except FileExistsError:
        raise
    except OSError:  # FAT and exFAT, as on most USB sticks, have no hard links
        target.touch(0o600, exist_ok=False)
        os.replace(draft, target)


def write(path: StrPath, secret: bytes, passphrase: str | None, *, overwrite: bool = False) -> None:
    fields: dict[str, Any] = {"encdb_key": VERSION}
    if passphrase is not None:
        if not passphrase:
            raise ValueError("the passphrase is empty; pass None to save the key without one")
        salt = os.urandom(16)
        fields |= {"argon2id": COST, "salt": salt.hex()}
        secret = _cipher(passphrase, salt, COST).encrypt(NONCE, secret, None)
    fields["secret"] = secret.hex()
    target = Path(path).resolve() if overwrite else Path(path)
    if not stat.S_ISDIR(mode_at(target.parent)):
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with os.fdopen(descriptor, "w") as file:
            print(json.dumps(fields | {"checksum": _checksum(fields)}), file=file, flush=True)
            os.fsync(file)
        (os.replace if overwrite else _place_new)(draft, target)
    except FileExistsError:
        raise FileExistsError(f"{path} already exists, and a key file is never overwritten") from None
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _parse(path: StrPath) -> dict[str, Any]:
    with open(path, "rb") as file:
        text = file.read(MAX_FILE_BYTES)
    try:
        fields = json.loads(text)
        if fields["encdb_key"] > VERSION:
            raise FormatVersionError(f"{path} is a key file of format {fields['encdb_key']}; upgrade encdb")
        if fields.pop("checksum") == _checksum(fields):
            return dict(fields)
    except ValueError, KeyError, TypeError, RecursionError:
        pass
    raise IntegrityError(f"{path} is not an encdb key file, or is damaged")


def is_locked(path: StrPath) -> bool:
    return "argon2id" in _parse(path)


def read(path: StrPath, passphrase: str | None) -> bytes:
    fields = _parse(path)
    secret = bytes.fromhex(fields["secret"])
    if "argon2id" not in fields:
        return secret
    if passphrase is None:
        raise WrongKeyError(f"{path} needs a passphrase")
    if any(fields["argon2id"][name] > most for name, most in MAX_COST.items()):
        raise IntegrityError(f"{path} asks for a passphrase cost beyond the limit {MAX_COST}")
    try:
        return _cipher(passphrase, bytes.fromhex(fields["salt"]), fields["argon2id"]).decrypt(NONCE, secret, None)
    except InvalidTag:
        raise WrongKeyError(f"the passphrase does not open {path}") from None
