"""Degenerate data, emptying and refilling, and small caches."""

import subprocess
import sys

import numpy as np
import pytest

import encdb
from tests.reference import distances


def clustered(count, dim, seed=0):
    rng = np.random.default_rng(seed)
    return (2 * rng.normal(size=(60, dim))[rng.integers(0, 60, count)] + rng.normal(size=(count, dim))).astype("f4")


def test_identical_vectors_make_an_ordinary_tree(make_db, scheme):
    db, vector = make_db(dim=8, scheme=scheme), np.arange(8, dtype=np.float32)
    count = 50_000 if scheme == "sealed" else 6_000
    db.insert(range(count - 1000), np.tile(vector, (count - 1000, 1)))
    for start in range(count - 1000, count, 250):
        db.insert(range(start, start + 250), np.tile(vector, (250, 1)))
    db.insert([-1], [vector[::-1]])
    stats = db.stats()
    assert count / 240 <= stats["leaves"] <= count / 40
    assert stats["depth"] <= 3
    assert db.search(vector, 300).distances == pytest.approx(np.zeros(300), abs=1e-12)
    assert db.search(vector[::-1], 1).ids == [-1]


def test_deleting_everything_and_filling_again(make_db, scheme):
    db, rows = make_db(dim=12, metric="l2", scheme=scheme, leaf_size=10), clustered(2500, 12)
    with encdb.Host(db.location) as host:
        for names, vectors in ((range(2500), rows), ([f"id {n}" for n in range(300)], rows[:300] * 1e-9 + 1e-7)):
            db.insert(names, vectors, [b"image", *[None] * (len(names) - 1)])
            trapdoor = db.trapdoor(vectors[9])
            hits = db.search(trapdoor) if scheme == "sealed" else db.decrypt(host.search(trapdoor), trapdoor)
            assert hits.ids[0] == names[9]
            for part in (names[:100], names[100:-1], names[-1:]):
                db.delete(part)
                db.check()
            assert (len(db), list(db), db.search(vectors[0]).ids, db.id_type) == (0, [], [], None)
            assert db.stats()["blocks"] == 0


@pytest.fixture
def drifted(make_db):
    rows = clustered(4000, 12)
    rows = rows[rows[:, 0].argsort()]
    db = make_db(dim=12, metric="l2", leaf_size=8)
    for start in range(0, 4000, 200):
        db.insert(range(start, start + 200), rows[start : start + 200])
    return db, rows


def lost(db, rows, ids, **options):
    return [id for id, found in zip(ids, db.search_many(rows[ids], **options).ids, strict=True) if found[0] != id]


@pytest.mark.parametrize("scheme", ["sealed", "lwe"])
def test_rows_that_came_before_their_neighbours_move_to_them(make_db, scheme):
    """A few rows of each cluster come first, and can only join the leaves of another, which never fill."""
    rng = np.random.default_rng(0)
    centres = 6 * rng.normal(size=(9, 24))
    labels = np.concatenate([np.zeros(3000, int), np.repeat(np.arange(1, 9), 3), np.repeat(np.arange(1, 9), 1000)])
    rows = (centres[labels] + rng.normal(size=(len(labels), 24))).astype("f4")
    db = make_db(dim=24, metric="l2", leaf_size=20, scheme=scheme)
    for part in np.split(np.arange(len(rows)), [3000, *range(3024, len(rows), 250)]):
        db.insert(part, rows[part])
    assert lost(db, rows, range(3000, 3024), probes=24) == []


def test_every_row_finds_itself_under_drift(drifted):
    db, rows = drifted
    assert lost(db, rows, range(4000)) == []
    for first in range(1, 10):
        db.delete(range(first, 4000, 10))
    assert lost(db, rows, range(0, 4000, 10), k=1, probes=8) == []


def test_a_tree_deepens_and_thins_under_drift(drifted):
    db, rows = drifted
    grown = db.stats()
    assert grown["depth"] > 1
    truth = [distances("l2", query, rows).argsort()[:10] for query in rows[::20] + 0.5]
    found = db.search_many(rows[::20] + 0.5).ids
    assert np.mean([np.isin(*pair) for pair in zip(found, truth, strict=True)]) >= 0.95
    for first in range(1, 10):
        db.delete(range(first, 4000, 10))
    assert db.stats()["leaves"] < grown["leaves"] / 3
    assert lost(db, rows, range(0, 4000, 10), probes=grown["leaves"]) == []


def test_a_small_cache_gives_the_same_results(make_db, key, scheme):
    db, rows = make_db(dim=40, scheme=scheme, leaf_size=30), clustered(5020, 40)
    db.insert([f"id {n}" for n in range(5000)], rows[:5000], metadata=[{"n": n % 4} for n in range(5000)])
    trapdoors = db.trapdoors(rows[5000:])

    def results(size):
        with encdb.open(db.location, key, cache_bytes=size) as other, encdb.Host(db.location, cache_bytes=size) as host:
            batches = [other.search_many(trapdoors, threads=2), other.search_many(rows[:3], 200, exact=True)]
            batches += [other.search_many(rows[:3], where={"n": 1}), [other.search(like="id 5", probes=50)]]
            if scheme != "sealed":
                batches.append(other.decrypt(host.search_many(trapdoors), trapdoors))
            return [[(hit.id, hit.distance, hit.metadata) for hits in batch for hit in hits] for batch in batches]

    assert results(db.stats()["bytes"] // 10) == results(1) == results(None)


MEASURE = """
import sys, numpy as np, encdb

def memory():
    return 1024 * int(next(line for line in open("/proc/self/status") if line.startswith("RssAnon")).split()[1])

key, queries, growth = encdb.Key.load(sys.argv[1]), np.load(sys.argv[2]), []
for location, cache_bytes in (sys.argv[3], None), (sys.argv[4], int(sys.argv[5])), (sys.argv[4], None):
    start, peak = memory(), 0
    with encdb.open(location, key, cache_bytes=cache_bytes) as db:
        for part in np.split(queries, 8):
            db.search_many(part, probes=8, threads=1)
            peak = max(peak, memory())
        db.search(queries[0], exact=True)
        growth.append(max(peak, memory()) - start)
print(*growth[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_within_the_cache_and_a_constant(make_db, key, tmp_path):
    rows = np.tile(clustered(15_000, 16), 128)
    with make_db(dim=2048) as small, make_db(dim=2048, leaf_size=200) as large:
        small.insert(range(500), rows[:500])  # searched first, to load the kernels
        large.insert(range(15_000), rows)
    key.save(tmp_path / "key")
    np.save(tmp_path / "queries.npy", rows[:32])
    arguments = [tmp_path / "key", tmp_path / "queries.npy", small.location, large.location, str(rows.nbytes // 10)]
    bounded, unbounded = map(int, subprocess.check_output([sys.executable, "-c", MEASURE, *arguments]).split())
    assert bounded < rows.nbytes // 10 + 40e6 < 0.6 * unbounded
