"""The default `probes` keeps its promise, on data that is hard in different ways."""

import numpy as np
import pytest

import encdb

ROWS, QUERIES = 6000, 200


def shaped(shape, rng):
    rows = rng.normal(size=(ROWS + QUERIES, 12)) @ rng.normal(size=(12, 40))
    if shape == "noise":
        rows = rng.normal(size=rows.shape)
    elif shape == "far clusters":
        rows += 3000 * rng.normal(size=(4, 40))[rng.integers(4, size=len(rows))]
    elif shape == "outliers":
        rows[:30] *= 1e7
    elif shape == "mixed lengths":
        rows *= rng.lognormal(size=(len(rows), 1))
    return np.split(rows.astype(np.float32), [ROWS])


def recall(found, truth):
    return np.mean([len(set(a) & set(b)) / len(b) for a, b in zip(found, truth, strict=True)])


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
@pytest.mark.parametrize("shape", ["plain", "noise", "far clusters", "outliers", "mixed lengths"])
def test_default_recall(make_db, metric, shape):
    rows, queries = shaped(shape, np.random.default_rng(0))
    db = make_db(dim=40, metric=metric, scheme="lwe", leaf_size=30)
    db.insert(range(ROWS), rows)
    truth, trapdoors = db.search_many(queries, exact=True).ids, db.trapdoors(queries)
    assert recall(db.search_many(queries).ids, truth) >= 0.95
    with encdb.Host(db.location) as host:
        assert recall(db.decrypt(host.search_many(trapdoors), trapdoors).ids, truth) >= 0.95


def test_outliers_find_themselves(make_db):
    rows, _ = shaped("plain", np.random.default_rng(0))
    rows[:300] *= 1e7
    db = make_db(dim=40, metric="l2", leaf_size=10)
    db.insert(range(ROWS), rows)
    assert db.search_many(rows[:300], k=1).ids == [[row] for row in range(300)]


def test_rows_among_many_blanks_find_themselves(make_db):
    rows = np.random.default_rng(0).normal(size=(ROWS, 96))
    rows[2000:] = 0
    db = make_db(dim=96, metric="l2", leaf_size=20)
    db.insert(range(ROWS), rows)
    found = np.ravel(db.search_many(rows[:2000], k=1).ids) == np.arange(2000)
    assert found.mean() >= 0.95  # the default is chosen on a sample, of which some 130 are such rows


def test_more_probes_find_more(make_db):
    rows, queries = shaped("plain", np.random.default_rng(0))
    db = make_db(dim=40, metric="l2", leaf_size=30)
    db.insert(range(ROWS), rows)
    truth = db.search_many(queries, exact=True).ids
    recalls = [recall(db.search_many(queries, probes=probes).ids, truth) for probes in (1, 8, 32, 1000)]
    assert recalls == sorted(set(recalls))
    assert recalls[-1] > 0.995
    assert db.stats()["probes"] < db.stats()["leaves"]


def test_a_large_batch_answers_each_query_as_a_single_search_does(make_db, scheme):
    rows, _ = shaped("plain", np.random.default_rng(0))
    db = make_db(dim=40, metric="l2", leaf_size=30, scheme=scheme)
    db.insert(range(ROWS), rows, metadata=[{"row": row} for row in range(ROWS)])
    trapdoors = db.trapdoors(rows[:300])
    batch = db.search_many(trapdoors, probes=40)
    assert batch.ids == [db.search(each, probes=40).ids for each in trapdoors]
    assert [hits[0].metadata["row"] for hits in batch] == list(range(300))
    if scheme != "sealed":
        with encdb.Host(db.location) as host:
            replies = host.search_many(trapdoors, probes=40)
            assert replies.envelopes == [host.search(each, probes=40).envelopes[0] for each in trapdoors]


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_each_of_many_near_copies_finds_itself(make_db, metric):
    rng = np.random.default_rng(0)
    rows, _ = shaped("plain", rng)
    rows[:400] = np.repeat(rows[:10], 40, axis=0) + 0.01 * rng.normal(size=(400, 40))
    db = make_db(dim=40, metric=metric)
    db.insert(range(ROWS), rows)
    assert db.search_many(rows[:400], k=1).ids == [[row] for row in range(400)]
