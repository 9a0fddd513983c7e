"""The root: a clear header, a part for the index key, a part for the record key, and the owner's signature."""

import struct
from typing import Any, NamedTuple

from encdb.crypto.keys import Keyring, verify_signature
from encdb.engine.blocks import Blocks
from encdb.engine.packing import pack, unpack
from encdb.errors import FormatVersionError, IntegrityError

FORMAT = 1
DATABASE_ID_BYTES = 16
_MAGIC = b"encdb\0"
_PREFIX = _MAGIC + FORMAT.to_bytes(2, "little")
_HEADER = struct.Struct("<6sH16s32s32sI")
_SIGNATURE_BYTES = 64

type State = dict[str, Any]


class Root(NamedTuple):
    """A root whose signature holds under the verify key that it names itself."""

    database: bytes
    verify: bytes
    check: bytes
    shared: bytes
    private: bytes

    @classmethod
    def parse(cls, raw: bytes, location: str) -> Root:
        if len(raw) < _HEADER.size + _SIGNATURE_BYTES or not raw.startswith(_MAGIC):
            raise IntegrityError(f"the root of {location} is damaged, or is not encdb's")
        _, version, database, verify, check, shared_size = _HEADER.unpack_from(raw)
        signed, signature = raw[:-_SIGNATURE_BYTES], raw[-_SIGNATURE_BYTES:]
        if version > FORMAT:
            try:  # a root that was signed as one of this format is not newer, but damaged in its number
                verify_signature(verify, signature, _PREFIX + signed[len(_PREFIX) :])
            except IntegrityError:
                message = f"{location} has format {version}, and this encdb reads {FORMAT}; upgrade encdb"
                raise FormatVersionError(message) from None
        verify_signature(verify, signature, signed)
        middle = _HEADER.size + shared_size
        return cls(database, verify, check, signed[_HEADER.size : middle], signed[middle:])

    def open(self, blocks: Blocks, part: str) -> State:
        return dict(unpack(blocks.sealers[part].unseal(getattr(self, part))))


def seal_root(ring: Keyring, blocks: Blocks, shared: State, private: State) -> bytes:
    first, second = blocks.sealers["shared"].seal(pack(shared)), blocks.sealers["private"].seal(pack(private))
    signed = _HEADER.pack(_MAGIC, FORMAT, ring.database, ring.verify, ring.check, len(first)) + first + second
    return signed + ring.sign(signed)
