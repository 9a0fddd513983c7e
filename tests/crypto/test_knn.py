import numpy as np
import pytest

from encdb.crypto.knn import EXTRA, PROTECTIONS, Lwe
from encdb.index.space import REACH

WIDTH = 64


@pytest.fixture(params=PROTECTIONS)
def kind(request):
    return PROTECTIONS[request.param]


def points(count, length=1.0, seed=0, width=WIDTH):
    rows = np.random.default_rng(seed).normal(size=(count, width))
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True) * length).astype(np.float32).astype(np.float64)


def scores(protection, rows, query, inner_product=False):
    """What a host computes, with the trapdoor's random factor and offset taken out again."""
    trapdoor = protection.queries(query[None])[0]
    anchors = protection.rows(np.stack([0 * query, query]), inner_product=True) @ trapdoor
    factor = (anchors[1] - anchors[0]) / (2 * query @ query)
    return (protection.rows(rows, inner_product=inner_product) @ trapdoor - anchors[0]) / factor, factor


@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize("width", [64, 96, 512])
def test_a_product_is_a_rising_linear_function_of_nearness(kind, inner_product, width):
    rows, (query,) = points(200, width=width) * np.linspace(0, 3, 200)[:, None], points(1, seed=1, width=width)
    found, factor = scores(kind(kind.generate(width)), rows, query, inner_product)
    assert 0.249 < factor < 4.001
    np.testing.assert_allclose(found, 2 * rows @ query - (not inner_product) * (rows**2).sum(axis=1), atol=1e-7)


@pytest.mark.parametrize("row_length", [1e-3, 1, 1e3, REACH])
@pytest.mark.parametrize("query_length", [1e-3, 1, 1e3, REACH])
def test_nothing_wraps_or_overflows_out_to_the_farthest_point(kind, row_length, query_length):
    rows, (query,) = points(50, row_length), points(1, query_length, seed=1)
    protection = kind(kind.generate(WIDTH))
    protected, trapdoor = protection.rows(rows, inner_product=False), protection.queries(query[None])[0]
    assert np.isfinite(protected.astype(np.float32) @ trapdoor.astype(np.float32)).all()
    assert np.abs(trapdoor).max() < 2.0**40, "a host would refuse it"
    # Rows may change places only where their true scores are within the noise.
    true = (2 * rows @ query - (rows**2).sum(axis=1))[(protected @ trapdoor).argsort()]
    noise = 4 * Lwe.NOISE / Lwe.GAMMA * (WIDTH + EXTRA) * (1 + row_length**2 + query_length)
    assert (np.diff(true) > -noise - 1e-13 * (1 + row_length**2) * (1 + query_length)).all()


def test_lwe_noise_is_there_and_within_its_bound():
    secrets = Lwe.generate(WIDTH)
    (before, after), rotation = secrets["stretches"][0], secrets["rotations"][0]
    opened = Lwe(secrets).rows(np.zeros((500, WIDTH)), inner_product=False) / after @ rotation.T / before
    noise = opened[:, :WIDTH] * Lwe.GAMMA
    np.testing.assert_allclose(noise, noise.round(), atol=0.01)
    assert (noise.round().min(), noise.round().max()) == (-Lwe.NOISE, Lwe.NOISE - 1)


def test_one_point_never_gives_the_same_ciphertext_and_distances_are_not_kept(kind):
    protection, same = kind(kind.generate(WIDTH)), np.tile(points(1), (2, 1))
    for first, second in (protection.rows(same, inner_product=False), protection.queries(same)):
        assert len(first) == kind.cipher_width(WIDTH)
        assert np.linalg.norm(first - second) > 0.02
    rows = points(100)
    protected = protection.rows(rows, inner_product=False)
    assert np.abs(np.linalg.norm(protected - protected[0], axis=1) - np.linalg.norm(rows - rows[0], axis=1)).max() > 0.1


def test_a_trapdoor_under_other_secrets_ranks_at_random(kind):
    rows, one, other = points(2000), kind(kind.generate(WIDTH)), kind(kind.generate(WIDTH))
    products = one.rows(rows, inner_product=False) @ other.queries(rows[:200]).T
    assert (products.argmax(axis=0) == np.arange(200)).sum() < 10


def test_key_matrices_are_well_conditioned(kind):
    secrets = kind.generate(WIDTH)
    for rotation, (before, after) in zip(secrets["rotations"], secrets["stretches"], strict=True):
        assert 1.5 < np.linalg.cond(before[:, None] * rotation * after) <= 4
