import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

import encdb
from encdb.storage.local import LocalStore
from tests.processes import Child, in_child, race

ROWS = np.random.default_rng(0).normal(size=(3000, 12)).astype(np.float32)


def file_size(db):
    return (Path(db.location) / "data.mdb").stat().st_size


def test_another_process_sees_each_commit_in_get_search_filters_and_its_host(make_db, key, scheme):
    db = make_db(dim=12, scheme=scheme)
    db.insert(range(2900), ROWS[:2900])

    def watcher():
        other, host = encdb.open(db.location, key), encdb.Host(db.location)
        while True:
            trapdoor = other.trapdoor(ROWS[2999])
            seen = [2999 in other, other.search(trapdoor, 1).ids == [2999], other.count({"new": True}) == 1]
            if scheme != "sealed":
                seen.append(other.decrypt(host.search(trapdoor, 1), trapdoor).ids == [2999])
            yield set(seen)

    with Child(watcher) as child:
        assert next(child) == {False}
        db.insert([2999], ROWS[2999:], metadata=[{"new": True}])
        assert next(child) == {True}
        db.delete([2999])
        assert next(child) == {False}


def test_one_path_opens_twice_and_outlives_the_first_handle(make_db, key):
    first = make_db(dim=12)
    with encdb.open(first.location, key) as second:
        first.insert([1], ROWS[:1])
        second.insert([2], ROWS[1:2])
        first.close()
        assert sorted(second) == [1, 2]


def test_writers_in_many_processes_lose_nothing(make_db):
    db = make_db(dim=12, leaf_size=4)

    def write(first):
        for row in range(first, 240, 12):
            db.insert(range(row, row + 3), ROWS[row : row + 3])

    with ExitStack() as stack:
        for child in [stack.enter_context(Child(write, first)) for first in (0, 3, 6, 9)]:
            next(child)
    assert db.version == 81
    assert np.array_equal([record.vector for record in db.get_many(range(240))], ROWS[:240])


def test_of_racing_creators_and_inserters_of_one_id_one_wins(tmp_path, key):
    def create():
        try:
            db, created = encdb.create(tmp_path / "db", key, dim=12), 1
        except encdb.DatabaseExistsError:
            db, created = encdb.open(tmp_path / "db", key), 0
        try:
            db.insert([7], ROWS[:1])
        except ValueError:
            return created, 0
        return created, 1

    with ExitStack() as stack:
        outcomes = [next(child) for child in [stack.enter_context(Child(create)) for _ in range(4)]]
    assert np.sum(outcomes, axis=0).tolist() == [1, 1]


def test_forked_children_repeat_no_nonce_and_no_trapdoor(make_db, tmp_path, key):
    db = make_db(dim=12, scheme="aspe")
    db.insert(range(50), ROWS[:50])
    db.trapdoor(ROWS[0]).to_bytes()

    def write():
        before = db._owner.store.sizes()
        db.upsert([0], ROWS[:1], [b"image"])
        store = LocalStore(db.location)
        blocks = store.read(list(store.sizes().keys() - before.keys()))
        return [block[:24] for block in blocks], db.trapdoor(ROWS[0]).for_host()[1].tobytes()

    nonces, trapdoors = zip(in_child(write), in_child(write), write(), strict=True)
    assert all(nonces)
    assert len({nonce for each in nonces for nonce in each}) == sum(map(len, nonces))
    assert len(set(trapdoors)) == 3


def test_a_child_searches_and_writes_whatever_other_threads_were_doing_at_the_fork(make_db):
    db = make_db(dim=12, cache_bytes=100_000)
    db.insert(range(500), ROWS[:500], metadata=[{"n": n} for n in range(500)])
    db.search_many(ROWS[:64], probes=2)

    def use():
        db.upsert([1], ROWS[1:2])
        return db.search_many(ROWS[:64], 1, threads=2).ids, db.count({"n": {"$gte": 400}})

    def fork():
        for _ in range(6):
            assert in_child(use) == ([[n] for n in range(64)], 100)

    race(fork, lambda: db.upsert([2], ROWS[2:3]), lambda: db.search(ROWS[0], where={"n": 3}))


@pytest.mark.parametrize("cache_bytes", [None, 50_000])
def test_readers_see_whole_commits_only(make_db, key, scheme, cache_bytes):
    """Each commit replaces the same 20 rows with a new generation, and moves others about."""
    db = make_db(dim=12, metric="l2", scheme=scheme, leaf_size=4, cache_bytes=cache_bytes)
    db.insert(range(20, 400), ROWS[20:400] + 10, metadata=[{"name": str(n)} for n in range(20, 400)])
    origin = np.zeros(12, np.float32)

    def generation(number):
        ids = [*range(20), *range(1000 + number, 1010 + number)]
        vectors = np.vstack([np.eye(12)[np.arange(20) % 12] * (1 + number / 128), ROWS[number : number + 10] + 10])
        db.upsert(ids, vectors, [b"%d" % number] * 30, [{"generation": number, "name": f"x{id}"} for id in ids])

    def whole(hits):
        assert sorted(hits.ids) == list(range(20))
        (number,) = {hit.metadata["generation"] for hit in hits}
        assert (hits.distances == 1 + number / 128).all()

    def write():
        for number in range(1, 12):
            generation(number)
            if number == 6:
                db.compact()

    def get():
        assert len({record.metadata["generation"] for record in other.get_many(range(20))}) == 1
        assert other.get(0).image().isdigit()

    def count():
        assert db.count({"name": {"$lt": "x"}}) == 380

    def ask_host():
        trapdoor = db.trapdoor(origin)
        with suppress(encdb.StaleTrapdoorError):
            whole(db.decrypt(host.search(trapdoor, 20, exact=True), trapdoor))

    generation(0)
    with encdb.open(db.location, key) as other, encdb.Host(db.location, cache_bytes=cache_bytes) as host:
        race(
            write,
            lambda: whole(db.search(origin, 20, probes=1000)),
            lambda: whole(db.search(origin, 20, where={"generation": {"$exists": True}})),
            get,
            count,
            db.check if scheme == "sealed" else ask_host,
        )


def test_threads_search_and_read_images_all_through_rotations(make_db):
    db = make_db(dim=12)
    db.insert(range(100), ROWS[:100], [b"%d" % n for n in range(100)])

    def read():
        hit = db.search(ROWS[5], 1)[0]
        assert (hit.id, hit.image()) == (5, b"5")

    race(lambda: [db.rotate(encdb.Key.generate()) for _ in range(6)], read, read, db.check)


def test_closing_under_busy_threads_raises_only_that_it_is_closed(make_db, key):
    db = make_db(dim=12, cache_bytes=1)
    db.insert(range(300), ROWS[:300])

    def until_closed(work):
        with pytest.raises(encdb.DatabaseClosedError):
            while True:
                work()

    works = (lambda: db.search(ROWS[0]), lambda: db.upsert([1], ROWS[:1]), db.check)
    race(lambda: (db.check(), db.close()), *(lambda work=work: until_closed(work) for work in works))
    in_child(lambda: encdb.open(db.location, key).compact())


def test_an_idle_iterator_does_not_make_the_file_grow(make_db):
    db = make_db(dim=12)
    db.insert(range(3000), ROWS)

    def churn():
        for number in range(40):
            db.upsert([0], ROWS[:1], [bytes([number]) * 200_000])

    churn()
    size, ids, records, hits = file_size(db), iter(db), db.records(), db.search(ROWS[1])
    next(ids), next(records)
    churn()
    assert file_size(db) < size + 1_000_000
    db.delete(range(2000, 3000))
    assert (len(list(ids)), len(list(records)), hits[0].id) == (2999, 1999, 1)


def test_a_thread_that_outlives_the_main_one_can_still_work(tmp_path):
    script = """if True:
        import sys, threading, numpy as np, encdb
        db = encdb.create(sys.argv[1], encdb.Key.generate(), dim=4)
        def work():
            threading.main_thread().join()
            db.insert(range(100), np.random.rand(100, 4))
            print(len(db.search_many(np.ones((100, 4)), threads=2)))
        threading.Thread(target=work).start()
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "db"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("100\n", "")
