"""Records, and the blocks that hold them.

Every record has a *row* number. Consecutive rows form a *group*, stored as one block of records and, for a host, one
of ciphertexts. The `groups` table names those, with a bit for each row that is present in them and each that is live.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from encdb.crypto.keys import Keyring
from encdb.engine.blocks import Blocks, split_names
from encdb.engine.packing import pack, packer, unpack
from encdb.errors import IntegrityError
from encdb.storage.base import NAME_BYTES

LIVE, PRESENT = 0, 1
_ENVELOPE_STEP = 64  # a host sees each envelope's length, rounded up to this


class Records(NamedTuple):
    ids: np.ndarray  # int64, or str objects
    vectors: np.ndarray  # float32 (rows, dim), contiguous
    extras: np.ndarray  # objects: `Extras.to_bytes()`

    def take(self, which: np.ndarray | slice) -> Records:
        return Records(self.ids[which], self.vectors[which], self.extras[which])

    @classmethod
    def join(cls, parts: Sequence[Records]) -> Records:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))


class Extras(NamedTuple):
    """What a record holds beside its id and vector."""

    metadata: dict[str, Any] | None = None
    image: list[bytes] | None = None  # see `images.py`
    code: bytes | None = None  # a learned hash, packed

    @classmethod
    def parse(cls, data: bytes | None) -> Extras:
        return cls() if data is None else cls(*unpack(data))

    def to_bytes(self) -> bytes | None:
        packed: bytes | None = self.pack_each([self])[0]
        return packed

    @staticmethod
    def pack_each(rows: Iterable[tuple[Any, ...]]) -> np.ndarray:
        """`to_bytes` of each tuple of fields."""
        pack = packer()
        return objects([pack(fields) if any(fields) else None for fields in rows])


def objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def fingerprints(ring: Keyring, ids: np.ndarray) -> np.ndarray:
    """128 keyed bits for each id, as two int64."""
    if ids.dtype == object:
        digests = [hashlib.sha256(each.encode(errors="surrogatepass")).digest()[:16] for each in ids]
        plain = np.frombuffer(b"".join(digests), "<i8").reshape(-1, 2)
    else:
        plain = np.zeros((len(ids), 2), "<i8")
        plain[:, 0] = ids
    return ring.fingerprint(plain)


def masks(entries: np.ndarray, which: int) -> np.ndarray:
    """The `LIVE` or `PRESENT` bits of entries of the `groups` table, as bool (groups, 64)."""
    return np.unpackbits(entries[:, 8 * which : 8 * which + 8], axis=1, bitorder="little").view(bool)


def rows_of(groups: np.ndarray, entries: np.ndarray, group_rows: int, which: int = LIVE) -> np.ndarray:
    position, offset = masks(entries, which).nonzero()
    return groups[position] * group_rows + offset


def names_of(entries: np.ndarray, part: int | None = None) -> list[bytes]:
    """The names of groups' records (part 0), their ciphertexts (1), or both."""
    names = entries[:, 16:]
    return split_names((names if part is None else names[:, NAME_BYTES * part : NAME_BYTES * (part + 1)]).tobytes())


def pack_records(records: Records) -> tuple[bytes, memoryview]:
    """The two parts of a block under `sealed`."""
    extras = records.extras.tolist()
    head = pack([records.ids.tolist(), extras if any(extras) else None])
    return len(head).to_bytes(4, "little") + head, records.vectors.data.cast("B")


def unpack_records(block: memoryview, dim: int) -> tuple[list[Any], np.ndarray, list[bytes | None] | None]:
    end = 4 + int.from_bytes(block[:4], "little")
    ids, extras = unpack(block[4:end])
    return ids, np.frombuffer(block[end:], "<f4").reshape(-1, dim), extras


def seal_envelopes(blocks: Blocks, records: Records) -> list[bytes]:
    """Each record sealed by itself, so that a host can hand it over without opening it."""

    def plain(head: bytes, vector: np.ndarray) -> bytes:
        return len(head).to_bytes(4, "little") + head + bytes(-len(head) % _ENVELOPE_STEP) + vector.tobytes()

    heads = map(packer(), zip(records.ids.tolist(), records.extras.tolist(), strict=True))
    return blocks.sealers["record"].seal_each(map(plain, heads, records.vectors, strict=True))


def open_envelopes(blocks: Blocks, envelopes: Sequence[bytes], dim: int) -> tuple[list[Any], np.ndarray, list[Any]]:
    opened = blocks.sealers["record"].unseal_each(envelopes)
    sizes = [int.from_bytes(each[:4], "little") for each in opened]
    if any(len(each) != 4 + size + -size % _ENVELOPE_STEP + 4 * dim for each, size in zip(opened, sizes, strict=True)):
        raise IntegrityError("a record is from before the database was reindexed")
    heads = [unpack(each[4 : 4 + size]) for each, size in zip(opened, sizes, strict=True)]
    vectors = np.frombuffer(b"".join([each[-4 * dim :] for each in opened]), "<f4").reshape(-1, dim)
    return [head[0] for head in heads], vectors, [head[1] for head in heads]
