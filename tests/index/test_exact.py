"""The float32 pass of an exact batch loses no row that a single search, all in float64, finds."""

import numpy as np
import pytest

from tests.reference import METRICS

DIM, ROWS, QUERIES = 37, 603, 70
SHAPES = {
    "plain": lambda rows: rows,
    "far from the origin": lambda rows: rows + 3000,
    "near copies": lambda rows: rows[np.arange(len(rows)) % 5] + 1e-6 * rows,
    "ties": np.sign,
    "all lengths": lambda rows: rows * np.geomspace(1e-5, 1e5, 7)[np.arange(len(rows)) % 7, None],
    "products underflow": lambda rows: rows * 3e-23,
    "products overflow": lambda rows: rows * 1e20,
    "queries overflow": lambda rows: rows * np.where(np.arange(len(rows)) < ROWS, 1e10, 1e30)[:, None],
}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shape", SHAPES)
def test_an_exact_batch_equals_single_searches(make_db, metric, shape):
    rows = SHAPES[shape](np.random.default_rng(0).normal(size=(ROWS + QUERIES, DIM))).astype(np.float32)
    db = make_db(dim=DIM, metric=metric)
    db.insert(range(ROWS), rows[:ROWS])
    for k in (1, 10, ROWS // 8):
        singles = [db.search(query, k, exact=True) for query in rows[ROWS:]]
        batch = db.search_many(rows[ROWS:], k, exact=True, threads=1)
        assert batch.ids == [hits.ids for hits in singles]
        np.testing.assert_array_equal(batch.distances, [hits.distances for hits in singles])
