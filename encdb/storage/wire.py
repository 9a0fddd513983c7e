"""The messages between `encdb serve` and its clients.

Each is one flat msgpack map. Lists travel as byte strings of fixed-width items, so that parsing a message never
takes much more memory than the message itself.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, get_args

import msgpack

from encdb.storage.base import MAX_BLOCK_BYTES, MAX_ROOT_BYTES, NAME_BYTES, block_name

MEDIA_TYPE = "application/vnd.msgpack"
WRITER_BYTES = 16
# Senders close a message once it holds this much.
PART_BYTES = 8 << 20
MAX_NAMES = 1 << 15
MAX_SMALL_BYTES = 2 << 20
MAX_BODY_BYTES = PART_BYTES + MAX_BLOCK_BYTES + MAX_ROOT_BYTES + 2 * MAX_SMALL_BYTES
MAX_REPLY_BYTES = 2 << 30
# Seconds for which the server holds a request for a turn before it says to ask again.
TURN_WAIT = 2.0


class WireError(ValueError):
    """A message is malformed."""


class Read(NamedTuple):
    names: bytes


class Blocks(NamedTuple):
    """The first of the blocks asked for, at least one. The client asks again for the rest."""

    sizes: bytes
    data: bytes


class Listing(NamedTuple):
    root: bytes | None
    names: bytes
    sizes: bytes


class Writer(NamedTuple):
    """Names one transaction, by random bytes."""

    writer: bytes


class Turn(NamedTuple):
    """`tag` is that of the root that the writer will build on, and `lease` the seconds until the turn lapses."""

    granted: bool
    tag: str
    lease: float


class Part(NamedTuple):
    """Blocks to add and names to drop. Parts count from 0, so one sent twice is taken once."""

    writer: bytes
    number: int
    names: bytes
    sizes: bytes
    data: bytes
    dropped: bytes


class Commit(NamedTuple):
    """The last `Part`, with the tag of the root to replace and the new root."""

    writer: bytes
    number: int
    names: bytes
    sizes: bytes
    data: bytes
    dropped: bytes
    base: str
    root: bytes


class Outcome(NamedTuple):
    """`certain` says that no earlier sending of a commit that is refused can have been applied either."""

    applied: bool
    certain: bool
    reason: str


class Search(NamedTuple):
    trapdoors: bytes
    k: int
    probes: int | None
    exact: bool


class Images(NamedTuple):
    """RGB images, 8 bits a channel. `shapes` holds the height and width of each."""

    shapes: bytes
    pixels: bytes


class Vectors(NamedTuple):
    """Rows of little-endian float32."""

    dim: int
    data: bytes


class Failure(NamedTuple):
    """The body of every error status. `error` is the name of an exception class."""

    error: str
    message: str


def encode(message: NamedTuple) -> bytes:
    return msgpack.packb(message._asdict())


def decode[Message: NamedTuple](kind: type[Message], body: bytes | bytearray) -> Message:
    """Raises `WireError` unless `body` holds exactly the fields of `kind`, each of its type."""
    maps: list[dict[Any, Any]] = []

    def only_map(fields: dict[Any, Any]) -> dict[Any, Any]:
        if maps:
            raise ValueError("nested maps")
        maps.append(fields)
        return fields

    try:
        fields = msgpack.unpackb(
            body, object_hook=only_map, max_map_len=len(kind._fields), max_array_len=0, max_ext_len=0, max_str_len=4096
        )
    except ValueError, TypeError, msgpack.UnpackException:
        raise WireError(f"the {kind.__name__} message is not a flat msgpack map") from None
    if not isinstance(fields, dict) or fields.keys() != set(kind._fields):
        raise WireError(f"a {kind.__name__} message has the fields {', '.join(kind._fields)}")
    for name, expected in kind.__annotations__.items():
        if type(fields[name]) not in (get_args(expected) or (expected,)):
            raise WireError(f"the field {name} of the {kind.__name__} message has the wrong type")
    if "writer" in fields and len(fields["writer"]) != WRITER_BYTES:
        raise WireError(f"a writer is named by {WRITER_BYTES} bytes")
    return kind(**fields)  # type: ignore[call-overload]


def tag(root: bytes | None) -> str:
    """Names a root in conditional requests."""
    return '"empty"' if root is None else f'"{block_name(root)[:16].hex()}"'


def split_names(names: bytes, limit: int = MAX_NAMES) -> list[bytes]:
    if len(names) % NAME_BYTES or len(names) > limit * NAME_BYTES:
        raise WireError(f"a list of names holds at most {limit} of {NAME_BYTES} bytes each")
    return [names[start : start + NAME_BYTES] for start in range(0, len(names), NAME_BYTES)]


def pack_numbers(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}i", *numbers)


def unpack_numbers(data: bytes, limit: int = MAX_NAMES) -> tuple[int, ...]:
    if len(data) % 4 or len(data) > 4 * limit:
        raise WireError(f"a list of sizes holds at most {limit} of 4 bytes each")
    return struct.unpack(f"<{len(data) // 4}i", data)


def join_blocks(blocks: Sequence[bytes | None]) -> Blocks:
    """A block that is absent has size -1."""
    sizes = pack_numbers([-1 if block is None else len(block) for block in blocks])
    return Blocks(sizes, b"".join(filter(None, blocks)))


def split_blocks(message: Blocks | Part | Commit) -> list[bytes | None]:
    sizes = unpack_numbers(message.sizes)
    if not all(-1 <= size <= MAX_BLOCK_BYTES for size in sizes):
        raise WireError(f"a block holds at most {MAX_BLOCK_BYTES} bytes")
    bounds = [0, *accumulate(max(size, 0) for size in sizes)]
    if bounds[-1] != len(message.data):
        raise WireError("the sizes of the blocks do not add up to their data")
    spans = zip(sizes, pairwise(bounds), strict=True)
    return [None if size < 0 else message.data[start:end] for size, (start, end) in spans]


def verified_blocks(part: Part | Commit) -> dict[bytes, bytes]:
    """The blocks of a part by name, each checked against its name."""
    names, blocks = split_names(part.names), split_blocks(part)
    present = [block for block in blocks if block is not None]
    if len(present) != len(blocks) or names != [block_name(block) for block in present]:
        raise WireError("a block does not match its name")
    return dict(zip(names, present, strict=True))
