import math

import numpy as np
import pytest

import encdb
from encdb.crypto.dp_hash import HashLayer, flip_probability

RNG = np.random.default_rng(0)
POINTS, FINGERPRINTS = RNG.normal(size=(2000, 64)).astype(np.float32), RNG.integers(0, 2**63, (2000, 2))


def layer(epsilon, secrets, key=bytes(32)):
    return HashLayer(secrets, key, epsilon)


def bits(codes):
    return np.unpackbits(codes, axis=1, bitorder="little").astype(bool)


@pytest.fixture(scope="module")
def secrets():
    return HashLayer.generate(64, 256, learned=False)


def flips(secrets, points=POINTS, fingerprints=FINGERPRINTS, key=bytes(32)):
    return bits(layer(1, secrets, key).rows(points, None, fingerprints)) != (points @ secrets["planes"] > 0)


@pytest.mark.parametrize("epsilon", [0.1, 1, 4, 8])
def test_the_flip_rate_is_that_of_laplace_noise_on_a_bit(secrets, epsilon):
    rate = flip_probability(epsilon)
    assert rate == pytest.approx(np.mean(RNG.laplace(0, 1 / epsilon, 1_000_000) > 0.5), rel=0.05)
    assert math.log((1 - rate) / rate) <= epsilon
    hashing, clean = layer(epsilon, secrets), POINTS @ secrets["planes"] > 0
    for codes in (hashing.rows(POINTS, None, FINGERPRINTS), hashing.queries(POINTS, None)):
        flipped = bits(codes) != clean
        for some in (flipped[clean], flipped[~clean], flipped[:, -8:]):
            assert some.mean() == pytest.approx(rate, abs=6 * math.sqrt(rate / some.size))


def test_only_an_infinite_budget_flips_nothing(secrets):
    many = np.tile(POINTS, (4, 1))
    clean = many @ secrets["planes"] > 0
    assert np.array_equal(bits(layer(math.inf, secrets).queries(many, None)), clean)
    assert not np.array_equal(bits(layer(60, secrets).queries(many, None)), clean)


def test_a_rows_noise_repeats_in_any_batch_and_a_querys_does_not(secrets):
    assert np.array_equal(flips(secrets)[5:9], flips(secrets, POINTS[5:9], FINGERPRINTS[5:9]))
    hashing = layer(1, secrets)
    assert (hashing.queries(POINTS, None) != hashing.queries(POINTS, None)).any(axis=1).all()


def test_noise_is_independent_across_ids_keys_codes_and_bits(secrets):
    usual = flips(secrets)
    others = [flips(secrets, fingerprints=FINGERPRINTS ^ np.array(change)) for change in ([1, 0], [0, 1])]
    others += [flips(secrets, key=b"\1" * 32), flips(secrets, -POINTS), *(np.roll(usual, n, 1) for n in (1, 8, 128))]
    for other in others:
        assert abs(np.corrcoef(usual.ravel(), other.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("length", [32, 40, 129])
def test_a_learned_hash_is_permuted_and_padded_with_zeros(length):
    secrets, learned = HashLayer.generate(64, length, learned=True), RNG.random((2000, length)) < 0.5
    codes = bits(layer(math.inf, secrets).rows(POINTS, learned, FINGERPRINTS))
    assert sorted(map(bytes, codes[:, :length].T)) == sorted(map(bytes, learned.T))
    assert not np.array_equal(codes[:, :length], learned)
    assert not bits(layer(0.1, secrets).rows(POINTS, learned, FINGERPRINTS))[:, length:].any()


def test_storing_a_record_again_shows_a_host_no_new_noise(make_db):
    db = make_db(dim=64, scheme="lwe", epsilon=1, leaf_size=50)

    def codes():
        run = db._owner.latest().tables["host_leaves"].read()
        return sorted(map(bytes, run.values))

    db.insert(range(3000), np.vstack([POINTS, -POINTS[:1000]]))
    first = codes()
    db.upsert(range(100), POINTS[:100])
    db.delete(range(100, 200))
    db.insert(range(100, 200), POINTS[100:200])
    db.compact()
    assert codes() == first
    db.rotate(encdb.Key.generate())
    assert not set(codes()) & set(first)
