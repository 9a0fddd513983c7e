from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import encdb
from encdb.engine import filters
from tests.reference import ORDER, distances, matches

NUMBERS = [
    0,
    -0.0,
    1,
    1.0,
    1.5,
    -3,
    2**53,
    2**53 + 1,
    float(2**53),
    2**63 - 1,
    2**63,
    2**64 - 1,
    -(2**63),
    1e19,
    10**19,
]
NUMBERS += [float("inf"), float("-inf"), 1e300]
TEXTS = ["", "1", "a", "A", "a\0", "a\0b", "a\0c", "ab", "é", "\uffff", "\U0001f600", "\udc80", "a" * 40, "a" * 41]
VALUES = [*NUMBERS, *TEXTS, None, True, False, [], [1], [1.0], [True], [1e19], [10**19], ["a", None], {}]
VALUES += [{"b": 1}, {"b": "a", "c": 2}, {"c": 2.0, "b": "a"}]
FIELDS = ["a", "b", "a.b", "a.b.c", "é", ""]

values, ordered = st.sampled_from(VALUES), st.sampled_from([*NUMBERS, *TEXTS, float("nan")])
operations = st.one_of(
    st.tuples(st.sampled_from(["$eq", "$ne"]), values),
    st.tuples(st.sampled_from(["$in", "$nin"]), st.lists(values, max_size=6)),
    st.tuples(st.sampled_from(list(ORDER)), ordered),
    st.tuples(st.just("$exists"), st.booleans()),
)
conditions = st.recursive(
    values | st.lists(operations, min_size=1, max_size=2).map(dict), lambda inner: inner.map(lambda c: {"$not": c})
)
wheres = st.recursive(
    st.dictionaries(st.sampled_from(FIELDS), conditions, max_size=2),
    lambda inner: (
        inner.map(lambda where: {"$not": where})
        | st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(inner, min_size=1, max_size=3), min_size=1)
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def zoo():
    """Every value in field `a`, and random ones in the others."""
    rng = np.random.default_rng(0)
    metadata = [{"a": value} for value in (*VALUES, float("nan"))]
    metadata += [{f: VALUES[rng.integers(len(VALUES))] for f in FIELDS if rng.random() < 0.6} for _ in range(200)]
    with TemporaryDirectory() as folder, encdb.create(folder, encdb.Key.generate(), dim=2) as db:
        db.insert(range(len(metadata)), np.ones((len(metadata), 2)), metadata=metadata)
        yield lambda where: (sorted(db.ids(where)), [id for id, each in enumerate(metadata) if matches(each, where)])


def test_every_operator_on_every_pair_of_values(zoo):
    conditions = [{name: value} for name in ORDER for value in (*NUMBERS, *TEXTS)]
    conditions += [each for value in VALUES for each in (value, {"$ne": value}, {"$in": [value, "x"]})]
    for condition in conditions:
        found, expected = zoo({"a": condition})
        assert found == expected, condition


@settings(max_examples=150)
@given(wheres)
def test_filters_agree_with_plain_python(zoo, where):
    found, expected = zoo(where)
    assert found == expected


def test_a_kept_filter_is_not_taken_for_a_similar_one_or_for_an_older_version(make_db):
    db = make_db(dim=2)
    stored = [1, True, "1", [1], None]
    db.insert(range(5), np.ones((5, 2)), metadata=[{"a": each} for each in stored])
    assert [db.search([1, 1], where={"a": each}).ids for each in stored] == [[0], [1], [2], [3], [4]]
    where = {"a": {"$in": [1]}}
    assert db.search([1, 1], where=where).ids == [0]
    where["a"]["$in"][0] = "1"
    assert db.search([1, 1], where=where).ids == [2]
    db.update_metadata([2, 3], [None, {"a": "1"}])
    assert db.search([1, 1], where=where).ids == [3]


def test_numpy_values_and_sets_serve_as_operands(make_db):
    db = make_db(dim=2)
    db.insert(range(4), np.ones((4, 2)), metadata=[{"n": each} for each in np.arange(4)])
    for choices in (np.array([1, 3]), {1, 3}, (np.int8(1), np.float32(3))):
        assert sorted(db.ids({"n": {"$in": choices}})) == [1, 3]


@pytest.fixture(scope="module")
def clusters():
    """Rows in 100 clusters, each with a random rank and with the rank of its distance along one axis."""
    rng = np.random.default_rng(1)
    rows = (rng.normal(size=(100, 24))[rng.integers(0, 100, 50_500)] * 2 + rng.normal(size=(50_500, 24))).astype("f4")
    vectors, queries = rows[:50_000], rows[50_000:]
    ranks = {"random": rng.permutation(50_000), "far": (-vectors[:, 0]).argsort().argsort()}
    metadata = [{"random": a, "far": b} for a, b in zip(*(each.tolist() for each in ranks.values()), strict=True)]
    with TemporaryDirectory() as folder, encdb.create(folder, encdb.Key.generate(), dim=24, metric="l2") as db:
        db.insert(range(50_000), vectors, metadata=metadata)
        yield db, vectors, queries[queries[:, 0].argsort()[:50]], ranks


@pytest.mark.parametrize("field", ["random", "far"])
@pytest.mark.parametrize("count", [25_000, 2_500, 500, 5, 0])
def test_a_filtered_search_fills_k_and_keeps_its_recall(clusters, field, count):
    db, vectors, queries, ranks = clusters
    chosen = np.flatnonzero(ranks[field] < count)
    batch = db.search_many(queries, 10, where={field: {"$lt": count}})
    assert all(len(set(ids)) == min(10, count) and np.isin(ids, chosen).all() for ids in batch.ids)
    truth = [chosen[distances("l2", query, vectors[chosen]).argsort()[:10]] for query in queries]
    assert sum(np.isin(*pair).sum() for pair in zip(batch.ids, truth, strict=True)) >= 0.95 * 50 * min(10, count)


def nested(wrap, depth, where):
    for _ in range(depth):
        where = wrap(where)
    return where


def containing_itself():
    where = {}
    where["$not"] = where
    return where


@pytest.mark.parametrize(
    "where",
    [
        "a = 1",
        [{"a": 1}],
        {1: 1},
        {"$nor": [{"a": 1}]},
        {"$and": []},
        {"$and": {"a": 1}},
        {"$or": ["a"]},
        {"a": {"$regex": "x"}},
        {"a": {"$gt": 1, "b": 2}},
        {"a": {"$gt": None}},
        {"a": {"$gt": True}},
        {"a": {"$in": "abc"}},
        {"a": {"$exists": 1}},
        {"a": b"bytes"},
        {"a": 2**64},
        {"a": {"$in": [0] * (filters.MAX_CHOICES + 1)}},
        {"a": {"$in": ["x" * 1_000_000] * filters.MAX_CHOICES}},
        {"$or": [{"a": 1}] * (filters.MAX_TERMS + 1)},
        {"$or": [{}] * 1_000_000},
        nested(lambda where: {"$not": where}, filters.MAX_DEPTH + 1, {"a": 1}),
        {"a": nested(lambda where: {"$not": where}, 100, 1)},
        nested(lambda where: {"$or": [where, where]}, 30, {"a": 1}),
        containing_itself(),
    ],
    ids=lambda _: "",
)
def test_a_bad_or_oversized_filter_is_refused_and_deletes_nothing(make_db, where):
    db = make_db(dim=2)
    db.insert([1], [[1, 1]], metadata=[{"a": 1}])
    for use in (db.count, db.ids, lambda w: db.search([1, 1], where=w), lambda w: db.delete(where=w)):
        with pytest.raises((TypeError, ValueError)):
            use(where)
    assert len(db) == 1


def test_filters_at_the_stated_limits_work(make_db):
    db = make_db(dim=2)
    db.insert([1], [[1, 1]], metadata=[{"a": "7"}])
    assert db.count(nested(lambda where: {"$not": where}, filters.MAX_DEPTH, {"a": "7"})) == 1
    assert db.count({"$or": [{"a": str(n)} for n in range(filters.MAX_TERMS)]}) == 1
    assert db.count({"a": {"$in": list(map(str, range(filters.MAX_CHOICES)))}}) == 1


def test_an_empty_filter_matches_everything_but_deletes_nothing(make_db):
    db = make_db(dim=2)
    assert db.count({"a": 1}) == db.count({}) == db.delete(where={"a": 1}) == 0
    db.insert([1], [[1, 1]])
    assert db.search([1, 1], where={}).ids == [1]
    with pytest.raises(ValueError):
        db.delete(where={})
