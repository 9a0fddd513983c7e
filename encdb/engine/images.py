"""Images, each sealed under a key of its own.

A record refers to its image as a list: the salt that the key derives from, then the joined names of the original's
blocks, and of the thumbnail's.
"""

import os

from encdb.crypto.keys import Keyring
from encdb.engine.blocks import Blocks, BlockWriter, split_names
from encdb.errors import IntegrityError, WrongKeyError

ORIGINAL, THUMBNAIL = 1, 2


def write_image(writer: BlockWriter, ring: Keyring, original: bytes, thumbnail: bytes | None) -> list[bytes]:
    salt = os.urandom(16)
    sealer = writer.blocks.sealer(ring.image_key(salt), "image")
    return [salt, writer.put_chunked(sealer, original), writer.put_chunked(sealer, thumbnail) if thumbnail else b""]


def read_image(blocks: Blocks, ring: Keyring, image: list[bytes], part: int, key: bytes | None = None) -> bytes:
    sealer = blocks.sealer(key or ring.image_key(image[0]), "image")
    sealed = blocks.fetch(split_names(image[part]))
    try:
        return b"".join(map(sealer.unseal, sealed))
    except IntegrityError:  # the blocks matched their names, so they are sound
        raise WrongKeyError("this is not the key of this image") from None


def image_names(image: list[bytes] | None) -> list[bytes]:
    return split_names(image[ORIGINAL] + image[THUMBNAIL]) if image else []
