import pickle
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import encdb
from encdb import Replies, Reply, Trapdoor, Trapdoors
from tests.photos import Swatch, photo
from tests.processes import in_child

ROWS = np.random.default_rng(0).normal(size=(200, 10)).astype(np.float32)


@pytest.fixture(params=["lwe", "aspe"])
def db(request, make_db):
    db = make_db(dim=10, metric="l2", scheme=request.param)
    db.insert(range(200), ROWS, [b"image %d" % n for n in range(200)], [{"n": n} for n in range(200)])
    return db


@pytest.fixture
def host(db):
    with encdb.Host(db.location) as made:
        yield made


def ask(db, host, query, k=5):
    trapdoor = db.trapdoor(query)
    return db.decrypt(host.search(trapdoor, k), trapdoor)


def test_trapdoors_and_replies_cross_between_three_processes_as_bytes(db, key):
    sent = db.trapdoor(ROWS[7]).to_bytes()
    answer = in_child(lambda: encdb.Host(db.location).search(Trapdoor.from_bytes(sent), 3).to_bytes())

    def read():
        hits = encdb.open(db.location, key).decrypt(Reply.from_bytes(answer), Trapdoor.from_bytes(sent))
        return hits.ids, hits[0].distance, hits[0].metadata, hits[0].image()

    assert in_child(read) == (db.search(ROWS[7], 3).ids, 0, {"n": 7}, b"image 7")


def test_batches_pickle_index_and_gather(db, host):
    trapdoors = pickle.loads(pickle.dumps(db.trapdoors(ROWS[:3])))
    replies = Replies.from_bytes(host.search_many(trapdoors, 1).to_bytes())
    assert db.decrypt(replies, trapdoors).ids == db.search_many(trapdoors, 1).ids == [[0], [1], [2]]
    assert db.decrypt(replies[-1], Trapdoor.from_bytes(trapdoors[-1].to_bytes())).ids == [2]
    singles = [db.trapdoor(row) for row in ROWS[:3]]
    assert db.decrypt(host.search_many(singles, 1), singles).ids == [[0], [1], [2]]
    none = Trapdoors.from_bytes(db.trapdoors(ROWS[:0]).to_bytes())
    assert db.decrypt(Replies.from_bytes(host.search_many(none).to_bytes()), none).ids == []


def test_two_trapdoors_for_one_query_differ_in_every_value(db):
    first, second = (db.trapdoor(ROWS[0]).for_host()[1] for _ in range(2))
    assert (first[:, :160] != second[:, :160]).all()


def test_a_trapdoor_opens_nothing_in_another_database_under_the_same_key(db, make_db, scheme):
    other = make_db(dim=10, metric="l2", scheme=scheme)
    other.insert(range(200), ROWS)
    trapdoor = db.trapdoor(ROWS[0])
    relabelled = Trapdoor.from_bytes(trapdoor.to_bytes().replace(trapdoor.database, other.trapdoor(ROWS[0]).database))
    with encdb.Host(other.location) as host:
        for use in (host.search, other.search):
            with pytest.raises(encdb.TrapdoorError):
                use(trapdoor)
            with pytest.raises((encdb.TrapdoorError, encdb.IntegrityError)):
                use(relabelled)


def test_a_wrong_index_key_is_refused_also_by_a_warm_host(db, host):
    trapdoor = db.trapdoor(ROWS[0])
    host.search(trapdoor)
    with pytest.raises(encdb.TrapdoorError):
        host.search(Trapdoor.from_bytes(trapdoor.to_bytes().replace(trapdoor.for_host()[0].index_key, bytes(32))))
    assert ask(db, host, ROWS[0]).ids[0] == 0


def test_a_trapdoor_serves_for_future_rows_and_backups_until_rotation(db, host, key, tmp_path):
    trapdoor = db.trapdoor(ROWS[0] + 1)
    db.insert([200], [ROWS[0] + 1])
    db.backup(tmp_path / "backup")
    assert db.decrypt(host.search(trapdoor, 1), trapdoor).ids == [200]
    db.rotate(key)
    with pytest.raises(encdb.TrapdoorError):
        host.search(trapdoor)
    assert ask(db, host, ROWS[0]).ids[0] == 0
    with encdb.Host(tmp_path / "backup") as old, encdb.open(tmp_path / "backup", key) as backup:
        assert backup.decrypt(old.search(trapdoor, 1), trapdoor).ids == [200]


def test_a_trapdoor_from_before_the_data_outgrew_its_scale_is_stale(db, host):
    trapdoor = db.trapdoor(ROWS[0])
    db.insert(range(200, 800), np.tile(ROWS, (3, 1)) * 1e4 + 1e7)
    with pytest.raises(encdb.StaleTrapdoorError):
        host.search(trapdoor)
    assert db.search(trapdoor, 1).ids == [0]
    assert ask(db, host, ROWS[5] * 1e4 + 1e7, 3).distances.tolist() == [0, 0, 0]


def test_a_host_can_omit_and_reorder_but_not_alter_invent_or_repeat(db, host, make_db):
    trapdoor = db.trapdoor(ROWS[0])
    (envelopes,) = host.search(trapdoor, 5).envelopes
    honest = db.search(ROWS[0], 5)
    hits = db.decrypt(Reply([envelopes[:0:-1]]), trapdoor)
    assert (hits.ids, hits.distances.tolist()) == (honest.ids[1:], honest.distances[1:].tolist())

    twin = make_db(dim=10, metric="l2", scheme=db.scheme)
    twin.insert(range(200), ROWS)
    with encdb.Host(twin.location) as other:
        foreign = other.search(twin.trapdoor(ROWS[0]), 1).envelopes[0]
    first = envelopes[0]
    flipped = [[first[:n] + bytes([first[n] ^ 1]) + first[n + 1 :]] for n in range(len(first))]
    for forged in (*flipped, foreign, [first, first], [first[:-1]], [b""], [trapdoor.to_bytes()[-80:]]):
        with pytest.raises(encdb.IntegrityError):
            db.decrypt(Reply([forged]), trapdoor)
    with pytest.raises(encdb.IntegrityError):
        db.decrypt(Replies([envelopes]), db.trapdoors(ROWS[:2]))


def test_a_reply_to_another_query_still_has_true_distances(db, host):
    hits = db.decrypt(host.search(db.trapdoor(ROWS[1]), 5), db.trapdoor(ROWS[0]))
    np.testing.assert_allclose(hits.distances, np.linalg.norm(ROWS[hits.ids] - ROWS[0], axis=1), rtol=1e-6)


def test_records_and_trapdoors_from_before_a_reindex_give_no_distance(make_db):
    class Double(Swatch):
        name, dim = "double", 384

        def embed(self, prepared):
            return np.tile(super().embed(prepared), 2)

    db = make_db(extractor=Double(), scheme="lwe")
    db.insert([1], images=[photo(1)])
    with encdb.Host(db.location) as host:
        trapdoor = db.trapdoor(photo(1))
        reply = host.search(trapdoor)
        db.reindex(Swatch())
        with pytest.raises(encdb.TrapdoorError):
            db.decrypt(reply, trapdoor)
        with pytest.raises(encdb.IntegrityError):
            db.decrypt(reply, db.trapdoor(photo(1)))
        assert ask(db, host, photo(1)).ids == [1]


def test_a_host_takes_no_plain_query_and_no_filter(db, host):
    with pytest.raises(TypeError):
        host.search(ROWS[0])
    with pytest.raises(TypeError):
        host.search(db.trapdoor(ROWS[0]), where={"n": 1})
    for bad in ({"k": 0}, {"k": 10**9}, {"probes": 0}):
        with pytest.raises(ValueError):
            host.search(db.trapdoor(ROWS[0]), **bad)


def test_a_missing_database_and_a_closed_host(db, host, tmp_path):
    with pytest.raises(encdb.DatabaseNotFoundError):
        encdb.Host(tmp_path / "none")
    host.close()
    with pytest.raises(encdb.DatabaseClosedError):
        host.search(db.trapdoor(ROWS[0]))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_trapdoor_with_a_wild_value_is_refused(db, host, value):
    trapdoor = db.trapdoor(ROWS[0])
    start = trapdoor.for_host()[1].tobytes()[:16]
    with pytest.raises(encdb.TrapdoorError):
        host.search(Trapdoor.from_bytes(trapdoor.to_bytes().replace(start, np.full(2, value).tobytes())))


@settings(max_examples=100)
@given(at=st.integers(0, 130) | st.integers(-100, -1), put=st.binary(max_size=3), cut=st.integers(0, 2))
def test_a_garbled_trapdoor_or_reply_gives_an_error_or_true_hits(db, host, at, put, cut):
    trapdoor = db.trapdoor(ROWS[0])

    def garbled(data):
        return data[:at] + put + data[at:][cut:]

    for reply in (
        lambda: host.search(Trapdoor.from_bytes(garbled(trapdoor.to_bytes()))),
        lambda: Reply.from_bytes(garbled(host.search(trapdoor).to_bytes())),
    ):
        try:
            hits = db.decrypt(reply(), trapdoor)
        except encdb.TrapdoorError, encdb.IntegrityError:
            continue
        np.testing.assert_allclose(hits.distances, np.linalg.norm(ROWS[hits.ids] - ROWS[0], axis=1), rtol=1e-6)


@pytest.mark.parametrize("item", [[], [[]], [b""], {}, "ab"], ids=repr)
@pytest.mark.parametrize(("kind", "magic"), [(Trapdoors, b"encdb trapdoor 1"), (Reply, b"encdb reply 1")])
def test_parsing_takes_memory_in_proportion_to_the_bytes(kind, magic, item):
    data = magic + msgpack.packb([item] * 50_000)
    tracemalloc.start()
    try:
        with pytest.raises((encdb.TrapdoorError, encdb.IntegrityError)):
            kind.from_bytes(data)
        assert tracemalloc.get_traced_memory()[1] < 40 * len(data)
    finally:
        tracemalloc.stop()
