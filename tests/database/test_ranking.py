"""Ranking against brute force in float64, by the key holder and through a keyless host."""

from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import encdb
from tests.reference import METRICS, assert_nearest, assert_true_hits, distances

# A host ranks ciphertexts of float32 points with LWE's noise. Its ties are this wide, as a share of the distance from
# the middle of the data to the query or the hits, or of the data's spread if that is larger.
HOST_TIE = 1e-4


def plain(rng, rows):
    return rows


def duplicates(rng, rows):
    return rows[rng.integers(0, 1 + len(rows) // 8, len(rows))]


def offset(rng, rows):
    return rows + 1e5 * rng.normal(size=rows.shape[1])


def outliers(rng, rows):
    return rows * np.where(rng.random((len(rows), 1)) < 0.05, 1e7, 1)


def huge(rng, rows):
    return rows * 1e36


def tiny(rng, rows):
    return rows * 1e-36


def lattice(rng, rows):
    return np.sign(rows)


def one_axis(rng, rows):
    return rows * np.geomspace(1, 1e-9, rows.shape[1])


SHAPES = (plain, duplicates, offset, outliers, huge, tiny, lattice, one_axis)


def host_tie(metric, query, vectors, hits):
    """`HOST_TIE` in the metric's own units."""
    query, vectors = query.astype(np.float64), vectors.astype(np.float64)
    if metric == "cosine":
        query, vectors = query / np.linalg.norm(query), vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    middle = np.median(vectors, axis=0)
    radii = np.linalg.norm(vectors - middle, axis=1)
    spread = np.median(radii[radii > 0]) if radii.any() else 0
    reach = max(spread, radii[hits.ids].max(), 0 if metric == "ip" else np.linalg.norm(query - middle))
    tie = HOST_TIE * reach
    return {"l2": tie, "cosine": tie * 2 * reach, "ip": tie * np.linalg.norm(query)}[metric]


@contextmanager
def filled(vectors, parts=1, **options):
    with TemporaryDirectory() as folder, encdb.create(folder, encdb.Key.generate(), **options) as db:
        for part in np.array_split(np.arange(len(vectors)), parts):
            db.insert(part, vectors[part])
        yield db
        db.check()


def ways(db, host):
    """The key holder's (single, batch) searches, then those through a host."""

    def one(query, k, **how):
        trapdoor = db.trapdoor(query)
        return db.decrypt(host.search(encdb.Trapdoor.from_bytes(trapdoor.to_bytes()), k, **how), trapdoor)

    def many(queries, k, **how):
        trapdoors = db.trapdoors(queries)
        return db.decrypt(host.search_many(trapdoors, k, **how), trapdoors)

    return [(db.search, db.search_many), (one, many)][: 1 + (db.scheme != "sealed")]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=4)
@given(
    seed=st.integers(0, 2**32),
    dim=st.sampled_from([17, 1, 2, 3, 64, 97, 130]),
    count=st.sampled_from([300, 1, 2, 33, 65]),
    k=st.sampled_from([10, 1, 400]),
    parts=st.sampled_from([1, 4]),
)
def test_exact_search_is_brute_force_and_any_search_fills_k(scheme, metric, shape, seed, dim, count, k, parts):
    rng = np.random.default_rng(seed)
    rows = shape(rng, rng.normal(size=(count + 3, dim))).astype(np.float32)
    vectors, queries = rows[:count], rows[count - 1 :]
    stored = dict(enumerate(vectors))
    with (
        filled(vectors, parts, dim=dim, metric=metric, scheme=scheme, leaf_size=8) as db,
        encdb.Host(db.location) as host,
    ):
        for hosted, (one, many) in enumerate(ways(db, host)):
            for query, hits in zip(queries, many(queries, k, exact=True), strict=True):
                for each in (hits, one(query, k)):  # a database this small is searched exactly by default
                    assert_nearest(each, metric, query, stored, k, hosted and host_tie(metric, query, vectors, each))
                assert_true_hits(one(query, k, probes=1), metric, query, stored, k)


@pytest.mark.parametrize("metric", METRICS)
def test_a_batch_equals_single_searches_on_any_number_of_threads(make_db, scheme, metric):
    rng = np.random.default_rng(1)
    rows = (rng.normal(size=(30, 19))[rng.integers(0, 30, 3040)] * 3 + rng.normal(size=(3040, 19))).astype(np.float32)
    db = make_db(dim=19, metric=metric, scheme=scheme, leaf_size=30)
    db.insert(range(3000), rows[:3000])
    trapdoors = db.trapdoors(rows[3000:])
    with encdb.Host(db.location) as host:
        for how in ({}, {"probes": 2}, {"exact": True}):
            pairs = [
                (db.search_many(trapdoors, threads=n, **how), [db.search(t, **how) for t in trapdoors]) for n in (1, 3)
            ]
            if scheme != "sealed":
                batch = db.decrypt(host.search_many(trapdoors, threads=3, **how), trapdoors)
                pairs.append((batch, [db.decrypt(host.search(t, **how), t) for t in trapdoors]))
            for batch, singles in pairs:
                assert batch.ids == [hits.ids for hits in singles] == [hits.ids for hits in batch]
                assert np.array_equal(batch.distances, [hits.distances for hits in singles])


def recall(batch, metric, queries, vectors):
    """The share of hits that are as near as the true tenth."""
    tenths = [np.sort(distances(metric, query, vectors))[9] for query in queries]
    return np.mean(
        [
            found <= tenth + 1e-9 * abs(tenth) + 1e-14 * (metric == "cosine")
            for found, tenth in zip(batch.distances, tenths, strict=True)
        ]
    )


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shape", [plain, duplicates, offset, outliers, huge, tiny])
def test_default_search_keeps_its_recall_on_odd_data(metric, shape):
    rng = np.random.default_rng(2)
    rows = rng.normal(size=(50, 23))[rng.integers(0, 50, 5100)] * 2 + rng.normal(size=(5100, 23))
    vectors, queries = np.split(shape(rng, rows).astype(np.float32), [5000])
    if metric == "ip" and shape is offset:  # else all the queries point one way, and are in effect one
        queries = rows[5000:].astype(np.float32)
    with filled(vectors, dim=23, metric=metric, scheme="lwe", leaf_size=40) as db, encdb.Host(db.location) as host:
        for _, many in ways(db, host):
            assert recall(many(queries, 10), metric, queries, vectors) >= 0.95


def test_siftsmall_against_its_published_truth(make_db, scheme, data):
    def read(name, dtype, width):
        return np.fromfile(data / "siftsmall" / f"siftsmall_{name}", dtype).reshape(-1, 1 + width)[:, 1:]

    base, queries = read("base.fvecs", "<f4", 128), read("query.fvecs", "<f4", 128)
    db = make_db(dim=128, metric="l2", scheme=scheme)
    db.insert(range(len(base)), base)
    assert db.stats()["probes"], "the default must be a search of the tree"
    truth = read("groundtruth.ivecs", "<i4", 100)[:, :10]
    expected = np.linalg.norm(base[truth].astype(np.float64) - queries[:, None], axis=2)
    with encdb.Host(db.location) as host:
        for _, many in ways(db, host):
            np.testing.assert_allclose(many(queries, 10, exact=True).distances, expected, rtol=1e-12)
            found = many(queries, 10).ids
            assert np.mean([np.isin(*pair) for pair in zip(found, truth, strict=True)]) >= 0.95


@pytest.mark.parametrize(("scheme", "dim"), [("sealed", 8192), ("sealed", 4097), ("lwe", 1031), ("aspe", 1031)])
def test_wide_vectors(scheme, dim):
    vectors = np.random.default_rng(3).normal(size=(60, dim)).astype(np.float32)
    with filled(vectors, dim=dim, scheme=scheme, leaf_size=8) as db, encdb.Host(db.location) as host:
        for one, _ in ways(db, host):
            assert_nearest(one(vectors[7], 5, exact=True), "cosine", vectors[7], dict(enumerate(vectors)), 5, 1e-6)
            assert one(vectors[7], 1, probes=3).ids == [7]


def test_an_empty_database_and_an_empty_batch(make_db, scheme):
    db = make_db(dim=3, scheme=scheme)
    with encdb.Host(db.location) as host:
        for count in (0, 1):
            for one, many in ways(db, host):
                assert len(one([1, 2, 3], 10)) == count
                assert many([[1, 2, 3]] * 2, 10).ids == [["a"] * count] * 2
                assert many(np.empty((0, 3)), 10).ids == []
            db.upsert(["a"], [[1, 1, 1]])


def test_max_distance_and_like(make_db, scheme):
    db = make_db(dim=1, metric="l2", scheme=scheme)
    db.insert(range(10), np.arange(10)[:, None] ** 2, metadata=[{"odd": n % 2 == 1} for n in range(10)])
    assert db.search([0], max_distance=4).ids == [0, 1, 2]
    assert db.search([-5], max_distance=4).ids == []
    assert db.search_many([[0], [81], [200]], max_distance=17).ids == [[0, 1, 2, 3, 4], [9, 8], []]
    assert db.search(like=0, k=3).ids == [1, 2, 3]
    assert db.search(like=3, k=2, where={"odd": False}).ids == [2, 4]
    assert db.search(like=3, max_distance=7).distances.tolist() == [5, 7]
    assert len(db.search(like=3, k=100)) == 9
    with pytest.raises(KeyError):
        db.search(like=10)


@pytest.mark.parametrize("rows", [40, 3000])
@pytest.mark.parametrize(("name", "metadata"), [(int, None), (int, {"a": 1}), (str, None)])
def test_a_repeated_search_gives_what_the_first_gave(make_db, rows, name, metadata):
    vectors = np.random.default_rng(0).normal(size=(rows, 20)).astype(np.float32)
    vectors[1:4] = vectors[0]
    db = make_db(dim=20)
    db.insert([name(7 * row) for row in range(rows)], vectors, metadata=metadata and [metadata] * rows)
    first = db.search(vectors[0].tolist())
    strided = np.asfortranarray(vectors)[0]
    for hits in (db.search(vectors[0]), db.search(strided), db.search(db.trapdoor(strided))):
        assert [(hit.id, hit.distance, hit.metadata) for hit in hits] == [
            (hit.id, hit.distance, metadata or {}) for hit in first
        ]
        assert hits.distances.dtype == np.float64
        assert hits[2:5].distances.tolist() == first.distances[2:5].tolist()
    assert sorted(first.ids[:4]) == sorted(name(7 * row) for row in range(4))


@pytest.mark.parametrize(
    ("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (-0.0, "zero"), (3e38, None), (1e-42, None)]
)
def test_a_repeated_search_still_checks_its_query(make_db, value, cause):
    db, query = make_db(dim=3), np.array([0, 0, value], np.float32)
    db.insert([0, 1, 2], np.eye(3))
    db.search(np.ones(3, np.float32))
    for call in (db.search, lambda query: db.search(db.trapdoor(query))):
        if cause:
            with pytest.raises(ValueError, match=cause):
                call(query)
        else:
            assert call(query).ids[0] == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_a_batch_that_is_partly_cached_keeps_its_order(make_db, key, threads):
    vectors = np.random.default_rng(0).normal(size=(8000, 8))
    with make_db(dim=8, metric="l2", leaf_size=16) as db:
        db.insert(range(8000), vectors)
    with encdb.open(db.location, key) as db:
        db.search_many(vectors[:700:50], k=1, probes=64)
        assert db.search_many(vectors[:700], k=1, probes=64, threads=threads).ids == [[row] for row in range(700)]
