"""Random operations on a database with tiny leaves, against a dict and brute force. It runs on any store."""

from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import encdb
from tests.reference import METRICS, assert_nearest, assert_true_hits, matches

EVERY_LEAF = 1 << 20
HOST_TIE = 1e-5  # the rows' scale is between 1 and 30

seeds = st.integers(0, 2**16)
sizes = st.sampled_from([1, 2, 7, 40, 150])
shares = st.sampled_from([0.01, 0.1, 0.5, 0.9, 1.0])
conditions = st.one_of(
    st.fixed_dictionaries({"tag": st.sampled_from(["a", "b", {"$ne": "c"}, {"$in": ["a", "c"]}, {"$exists": False}])}),
    st.fixed_dictionaries(
        {"n": st.dictionaries(st.sampled_from(["$lt", "$gte", "$eq"]), st.integers(0, 9), min_size=1)}
    ),
)
filters = st.one_of(
    conditions,
    st.fixed_dictionaries({"$not": conditions}),
    st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(conditions, min_size=1, max_size=2), min_size=1),
)


class Row(NamedTuple):
    vector: np.ndarray
    metadata: dict
    image: bytes | None


class Model(RuleBasedStateMachine):
    """Two handles and a `Host` stay open, so that each must carry its caches across the others' commits."""

    def __init__(self, fresh, scheme):
        super().__init__()
        self.location, self.options = fresh()
        self.scheme, self.key = scheme, encdb.Key.generate()
        self.rows, self.numbers, self.handles = {}, count(), []
        self.cleanup = ExitStack()
        self.rng, self.centre, self.version = np.random.default_rng(0), 0.0, 0

    @initialize(
        dim=st.sampled_from([3, 20, 330]),
        metric=st.sampled_from(METRICS),
        leaf_size=st.sampled_from([2, 3, 8]),
        id_type=st.sampled_from([int, str]),
    )
    def create(self, dim, metric, leaf_size, id_type):
        self.dim, self.metric, self.id_type = dim, metric, id_type
        shape = {"dim": dim, "metric": metric, "scheme": self.scheme, "leaf_size": leaf_size}
        encdb.create(self.location, self.key, **shape, **self.options).close()
        self.handles = [self.open(None), self.open(40_000)]
        self.host = self.cleanup.enter_context(encdb.Host(self.location, **self.options))

    def open(self, cache_bytes):
        options = {"cache_bytes": cache_bytes, "min_version": self.version, **self.options}
        return self.cleanup.enter_context(encdb.open(self.location, self.key, **options))

    def teardown(self):
        with self.cleanup:
            for db in self.handles[:1]:
                db.check()
                assert {record.id: record.metadata for record in db.records()} == {
                    id: row.metadata for id, row in self.rows.items()
                }

    def begin(self, seed):
        """Seeds the step, and picks the handle that takes it."""
        self.rng = np.random.default_rng([seed, self.version])
        return self.handles[seed % 2]

    def vectors(self, size):
        return (self.centre + self.rng.normal(size=(size, self.dim))).astype(np.float32)

    def metadata(self):
        fields = {"tag": "abc"[self.rng.integers(3)], "n": int(self.rng.integers(10))}
        return {name: value for name, value in fields.items() if self.rng.random() < 0.8}

    def some_ids(self, share):
        ids = list(self.rows)
        return [ids[i] for i in self.rng.permutation(len(ids))[: int(np.ceil(share * len(ids)))]]

    def new_ids(self, size):
        return [self.id_type(next(self.numbers)) for _ in range(size)]

    def put(self, write, ids):
        vectors = self.vectors(len(ids))
        if self.rng.random() < 0.2:
            vectors[:] = vectors[0]
        bare = self.rng.random() < 0.3
        metadata = [{} if bare else self.metadata() for _ in ids]
        images = [None if bare or self.rng.random() > 0.1 else self.rng.bytes(300) for _ in ids]
        write(ids, vectors, *(() if bare else (images, metadata)))
        self.rows |= dict(zip(ids, map(Row, vectors, metadata, images, strict=True), strict=True))

    def matching(self, where):
        return {id: row.vector for id, row in self.rows.items() if matches(row.metadata, where)}

    @rule(seed=seeds, size=sizes, drift=st.sampled_from([0, 0, 1]))
    def insert(self, seed, size, drift):
        db = self.begin(seed)
        self.centre = self.centre + drift * self.rng.normal(size=self.dim)
        self.put(db.insert, self.new_ids(size))

    @rule(seed=seeds, share=shares, size=sizes)
    def upsert(self, seed, share, size):
        self.put(self.begin(seed).upsert, self.some_ids(share) + self.new_ids(size))

    @rule(seed=seeds)
    def refuse_a_present_id_and_a_missing_one(self, seed):
        db, ids = self.begin(seed), self.new_ids(2) + self.some_ids(0.01)
        with pytest.raises(KeyError):
            db.delete(ids)
        if self.rows:
            with pytest.raises(ValueError, match="row 2"):
                db.insert(ids, self.vectors(len(ids)))
        assert db.version == self.version

    @rule(seed=seeds, share=shares)
    def delete(self, seed, share):
        db, ids = self.begin(seed), self.some_ids(share)
        assert db.delete(ids) == len(ids)
        for id in ids:
            del self.rows[id]
        assert not any(id in each for id in ids[:2] for each in self.handles)

    @rule(seed=seeds, where=filters)
    def delete_where(self, seed, where):
        gone = self.matching(where)
        assert self.begin(seed).delete(where=where) == len(gone)
        self.rows = {id: row for id, row in self.rows.items() if id not in gone}

    @rule(seed=seeds, share=shares)
    def update_metadata(self, seed, share):
        db, changes = self.begin(seed), {id: self.metadata() for id in self.some_ids(share)}
        db.update_metadata(list(changes), list(changes.values()))
        self.rows |= {id: self.rows[id]._replace(metadata=new) for id, new in changes.items()}

    @rule(seed=seeds, where=filters, k=sizes)
    def filter(self, seed, where, k):
        db, expected, (query,) = self.begin(seed), self.matching(where), self.vectors(1)
        assert db.count(where) == len(expected)
        assert sorted(db.ids(where)) == sorted(expected)
        assert_nearest(db.search(query, k, where=where), self.metric, query, expected, k)
        assert_true_hits(db.search(query, k, where=where, probes=1), self.metric, query, expected, k)

    @rule(seed=seeds)
    def get(self, seed):
        db, ids = self.begin(seed), self.some_ids(0.5)
        for id, record in zip(ids, db.get_many(ids), strict=True):
            row = self.rows[id]
            assert (record.id, record.metadata, record.vector.tobytes()) == (id, row.metadata, row.vector.tobytes())
            assert (record.image() if record.has_image else None) == row.image

    @rule(which=st.integers(0, 1), cache_bytes=st.sampled_from([None, 1, 200_000]))
    def reopen(self, which, cache_bytes):
        self.handles[which].close()
        self.handles[which] = self.open(cache_bytes)

    @rule(seed=seeds)
    def compact(self, seed):
        self.begin(seed).compact()

    @rule(seed=seeds, change_scheme=st.sampled_from([False, False, True]))
    def rotate(self, seed, change_scheme):
        db, self.key = self.begin(seed), encdb.Key.generate()
        if change_scheme:
            self.scheme = str(self.rng.choice(["sealed", "lwe", "aspe"]))
        db.rotate(self.key, scheme=self.scheme)
        with self.handles[1 - seed % 2] as other, pytest.raises(encdb.WrongKeyError):
            len(other)
        self.handles[1 - seed % 2] = self.open(None)

    @invariant()
    def searches_agree(self):
        stored = {id: row.vector for id, row in self.rows.items()}
        db, (query,) = self.handles[self.rng.integers(2)], self.vectors(1)
        k = int(self.rng.choice([1, 10, 60]))
        assert len(db) == len(stored)
        assert db.version >= self.version
        self.version = db.version
        ways = [(db.search, 0.0)]
        if self.scheme != "sealed":
            trapdoor = db.trapdoor(query)
            ways.append((lambda _, k, **how: db.decrypt(self.host.search(trapdoor, k, **how), trapdoor), HOST_TIE))
        for search, tie in ways:
            assert_true_hits(search(query, k, probes=1), self.metric, query, stored, k)
            # Either of these reads every cache, so leaving them out at times lets stale entries build up.
            for how in ({"exact": True}, {"probes": EVERY_LEAF}):
                if self.rng.random() < 0.7:
                    hits = search(query, k, **how)
                    assert_nearest(hits, self.metric, query, stored, k, tie)
                    assert [hit.metadata for hit in hits] == [self.rows[id].metadata for id in hits.ids]


def run(fresh, scheme, *, examples=10, steps=20):
    """`fresh()` gives an empty location and its store options, as `(location, options)`, for each example."""
    # The database draws its own randomness from the OS, so a failure may not repeat and cannot be shrunk.
    limits = settings(max_examples=examples, stateful_step_count=steps, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Model(fresh, scheme), settings=limits)
