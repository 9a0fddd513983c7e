import tracemalloc
from contextlib import suppress
from typing import get_args

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from encdb.storage import wire
from encdb.storage.base import block_name

KINDS = [kind for kind in vars(wire).values() if isinstance(kind, type) and hasattr(kind, "_fields")]
VALUES = {
    bytes: st.binary(max_size=70),
    int: st.integers(-(2**63), 2**64 - 1),
    float: st.floats(allow_nan=False),
    bool: st.booleans(),
    str: st.text(max_size=20),
    type(None): st.none(),
}
anything = st.recursive(st.one_of(*VALUES.values()), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


def field_types(kind):
    return {name: get_args(each) or (each,) for name, each in kind.__annotations__.items()}


def messages_of(kind):
    fields = {name: st.one_of(*(VALUES[each] for each in types)) for name, types in field_types(kind).items()}
    if "writer" in fields:
        fields["writer"] = st.binary(min_size=16, max_size=16)
    return st.builds(kind, **fields)


messages = st.sampled_from(KINDS).flatmap(messages_of)


def parse(kind, body):
    """Anything but a message of the right types, or `WireError`, fails the test."""
    with suppress(wire.WireError):
        message = wire.decode(kind, body)
        assert all(type(getattr(message, name)) in types for name, types in field_types(kind).items())
        if kind in (wire.Part, wire.Commit):
            assert all(block_name(block) == name for name, block in wire.verified_blocks(message).items())
        if kind is wire.Blocks:
            assert b"".join(filter(None, wire.split_blocks(message))) == message.data


@settings(max_examples=150)
@given(messages)
def test_messages_round_trip_and_no_prefix_or_extension_parses(message):
    body = wire.encode(message)
    assert wire.decode(type(message), body) == message
    for other in (*(body[:end] for end in range(len(body))), body + b"\0"):
        with pytest.raises(wire.WireError):
            wire.decode(type(message), other)


@settings(max_examples=300)
@given(st.sampled_from(KINDS), st.binary() | anything.map(msgpack.packb))
def test_arbitrary_input(kind, body):
    parse(kind, body)


@settings(max_examples=200)
@given(messages, st.data())
def test_a_field_of_any_value(message, data):
    fields = message._asdict() | {data.draw(st.sampled_from(message._fields)): data.draw(anything)}
    parse(type(message), msgpack.packb(fields))


@settings(max_examples=50)
@given(messages, st.integers(0, 255))
def test_every_byte_replaced(message, value):
    body = wire.encode(message)
    for place in range(len(body)):
        parse(type(message), body[:place] + bytes([value]) + body[place + 1 :])


@given(st.lists(st.none() | st.binary()))
def test_blocks_round_trip(blocks):
    assert wire.split_blocks(wire.join_blocks(blocks)) == blocks


@pytest.mark.parametrize("sizes", [[2], [4], [-2, 3], [2**31 - 1]])
def test_sizes_must_match_the_data(sizes):
    with pytest.raises(wire.WireError):
        wire.split_blocks(wire.Blocks(wire.pack_numbers(sizes), b"abc"))


def test_a_block_must_match_its_name():
    with pytest.raises(wire.WireError):
        wire.verified_blocks(wire.Part(bytes(16), 0, block_name(b"a"), *wire.join_blocks([b"b"]), b""))


BOMBS = {
    "many lists": b"\xdd\x00\x10\x00\x00" + b"\x90" * (1 << 20),
    "deep maps": b"\x81\xa1a" * (1 << 18),
    "a huge map": b"\xdf\xff\xff\xff\xff",
    "a huge string": b"\x81\xa5names\xc6\xff\xff\xff\xff",
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_message_cannot_claim_much_memory(bomb):
    tracemalloc.start()
    try:
        with pytest.raises(wire.WireError):
            wire.decode(wire.Read, BOMBS[bomb])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
