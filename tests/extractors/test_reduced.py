import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from encdb.extractors.projection import principal_axes, quantizing_rotation, unit
from encdb.extractors.reduced import Reduced
from tests.photos import Swatch, photo


def precision(vectors, labels):
    scores = vectors @ vectors.T - 1e9 * np.eye(len(vectors))
    return np.mean(labels[np.argsort(-scores, axis=1)[:, :5]] == labels[:, None])


@pytest.mark.parametrize("rows", [12, 200])
def test_principal_axes_equal_the_singular_vectors(rows):
    sample = np.random.default_rng(0).standard_normal((rows, 30)) * np.arange(1, 31)
    expected = np.linalg.svd(sample)[2][:5]
    assert np.abs(expected @ principal_axes(sample, 5)) == pytest.approx(np.eye(5), abs=1e-4)


def test_the_learned_rotation_loses_less_than_a_random_one():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((20, 32))[rng.integers(20, size=500)] + 0.1 * rng.standard_normal((500, 32))
    learned, random = quantizing_rotation(rows, 32), np.linalg.qr(rng.standard_normal((32, 32)))[0]
    assert learned.T @ learned == pytest.approx(np.eye(32), abs=1e-4)
    assert np.abs(rows @ learned).mean() > 1.1 * np.abs(rows @ random).mean()


def test_labels_find_classes_that_louder_noise_hides():
    rng = np.random.default_rng(0)
    labels = np.arange(1200) % 10
    vectors = rng.standard_normal((1200, 192)) * np.where(np.arange(192) < 40, 3, 0.3)
    vectors[:, 40:50] += 2 * np.eye(10)[labels]
    vectors, found = unit(vectors), []
    for given_labels in (None, labels[:1000]):
        reduced = Reduced(Swatch(), pca=16, bits=32)
        reduced.learn_vectors(vectors[:1000], given_labels)
        unseen = reduced.reduce(vectors[1000:])
        found.append([precision(rows, labels[1000:]) for rows in (unseen.vectors, unseen.codes - 0.5)])
    assert max(found[0]) < 0.3
    assert min(found[1]) > 0.9


@settings(max_examples=12)
@given(st.integers(1, 6), st.sampled_from([None, 1, 3, 100]), st.sampled_from([8, 192]), st.sampled_from([32, 33, 256]))
def test_however_poor_the_sample_later_photos_stay_distinct(count, classes, pca, bits):
    reduced = Reduced(Swatch(), pca=pca, bits=bits)
    reduced.fit([photo(n // 2) for n in range(count)], classes and [f"class {n % classes}" for n in range(count)])
    found = reduced.features([photo(seed) for seed in range(10, 16)])
    assert np.linalg.norm(found.vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert (found.vectors @ found.vectors.T - np.eye(6)).max() < 0.9999
    assert len(np.unique(found.codes, axis=0)) > 1
