import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import encdb
from encdb.crypto.primitives import Stream, block_permutation, derive
from encdb.crypto.sealing import Sealer, padded_size

SEALER = Sealer(bytes(32), b"context")


def test_known_answers():
    """RFC 4231's second case, FIPS 197's appendix C.3, and AES-256 of zeros under zeros."""
    assert derive(b"Jefe", b"what do ya want for nothing?").hex().startswith("5bdcc146bf60754e6a042426089575c7")
    block = np.frombuffer(bytes.fromhex("00112233445566778899aabbccddeeff"), np.uint8)
    assert block_permutation(bytes(range(32)))(block).tobytes().hex() == "8ea2b7ca516745bfeafc49904b496089"
    assert Stream(bytes(32)).integers("u1", 16).tobytes().hex() == "dc95c078a2408989ad48a21492842087"


def test_a_stream_without_a_key_is_fresh_and_uniform():
    first, second = Stream().uniform(100_000), Stream().uniform(100_000)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    assert np.histogram(first, 10, (-1, 1))[0] == pytest.approx(np.full(10, 10_000), rel=0.07)
    assert sorted(Stream().permutation(50)) == list(range(50))


@given(st.lists(st.binary(max_size=3000), max_size=3))
def test_a_block_opens_to_its_parts_and_shows_only_a_size_class(parts):
    block = SEALER.seal(*parts)
    assert SEALER.unseal(block) == b"".join(parts)
    assert len(block) == padded_size(len(block))


def test_size_classes_are_few_and_waste_little():
    sizes = np.unique(np.geomspace(1, 1 << 24, 20_000).astype(int))
    padded = np.array([padded_size(int(size)) for size in sizes])
    assert (sizes <= padded).all()
    assert (padded <= sizes * 1.125 + 4096).all()
    assert len(set(padded)) < 110


def test_no_two_messages_share_a_nonce():
    sealed = [*SEALER.seal_each([b"same"] * 500), *(SEALER.seal(b"same") for _ in range(500))]
    assert len({each[:24] for each in sealed}) == len({each[24:] for each in sealed}) == 1000


def test_any_change_another_key_or_another_context_is_refused():
    block = SEALER.seal(b"content")
    flips = [block[:n] + bytes([block[n] ^ 1]) + block[n + 1 :] for n in range(len(block))]
    for damaged in (*flips, *(block[:n] for n in range(len(block))), block + b"\0"):
        with pytest.raises(encdb.IntegrityError):
            SEALER.unseal(damaged)
    for other in (Sealer(b"\1" * 32, b"context"), Sealer(bytes(32), b"other")):
        with pytest.raises(encdb.IntegrityError):
            other.unseal(block)
