import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from tests.reference import distances


def brute_force(metric, vectors, limit):
    labels = connected_components(np.array([distances(metric, each, vectors) <= limit + 1e-12 for each in vectors]))[1]
    groups = [np.flatnonzero(labels == label).tolist() for label in np.flatnonzero(np.bincount(labels) > 1)]
    return sorted(groups, key=lambda group: (-len(group), group[0]))


@pytest.mark.parametrize(("metric", "limit"), [("l2", 0.5), ("cosine", 0.005), ("l2", 0), ("cosine", 0)])
@pytest.mark.parametrize("others", [50, 2200])
def test_groups_agree_with_brute_force(make_db, metric, limit, others):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(8, 24))
    near = [centres[n] + 0.02 * rng.normal(size=(size, 24)) for n, size in enumerate((2, 3, 5, 40))]
    copies = [np.tile(centres[4], (300, 1)), np.tile(centres[5], (6, 1)), np.tile(centres[5] + 0.01, (6, 1))]
    chain = centres[6] + 0.06 * np.arange(12)[:, None] * centres[7]
    vectors = rng.permutation(np.vstack([*near, *copies, chain, rng.normal(size=(others, 24))])).astype(np.float32)
    db = make_db(dim=24, metric=metric, leaf_size=40)
    db.insert(range(len(vectors)), vectors)
    assert db.duplicates(limit) == brute_force(metric, vectors, limit)


def test_the_default_distance_a_filter_and_small_databases(make_db, scheme):
    db = make_db(dim=2, scheme=scheme)
    assert db.duplicates() == []
    db.insert(["a"], [[1, 0]], metadata=[{"kept": True}])
    assert db.duplicates() == []
    db.insert(["b", "c", "d"], [[2, 0.1], [3, 0], [0, 1]], metadata=[{"kept": True}, None, {"kept": True}])
    assert db.duplicates() == [["a", "b", "c"]]
    assert db.duplicates(0) == [["a", "c"]]
    assert db.duplicates(2) == [["a", "b", "c", "d"]]
    assert db.duplicates(where={"kept": True}) == [["a", "b"]]
    assert db.duplicates(where={"kept": 7}) == []


def test_inner_products_are_refused(make_db):
    with pytest.raises(ValueError):
        make_db(dim=2, metric="ip").duplicates()
