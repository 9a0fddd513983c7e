"""Parsing trapdoors and replies, whose bytes come from the other side."""

from typing import Any, NoReturn

import msgpack

from encdb.crypto.sealing import OVERHEAD


def _refuse(*_: object) -> NoReturn:
    raise ValueError("not a part of any message")


def unpack_message(data: bytes, magic: bytes) -> tuple[Any, ...]:
    """One list, whose inner lists hold sealed messages only. Raises `ValueError` at the first sign of anything else.

    Unchecked, a byte of input could cost 70 of memory.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"expected bytes, not {type(data).__name__}")
    others = 0

    def check(items: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal others
        others += not all(type(each) is bytes and len(each) >= OVERHEAD for each in items)
        return _refuse() if others > 1 else items

    if data[: len(magic)] != magic:
        _refuse()
    hooks = {"list_hook": check, "object_hook": _refuse, "ext_hook": _refuse}
    message = msgpack.unpackb(memoryview(data)[len(magic) :], use_list=False, max_str_len=0, max_ext_len=0, **hooks)
    return message if type(message) is tuple else _refuse()
