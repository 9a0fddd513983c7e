"""The same `Database` and `Host` on every back end."""

import io
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import encdb
from bench.loopback import Server
from tests.remote.fixtures import Place
from tests.remote.test_faults import FAULTS

DIM = 24


def vectors(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, DIM)).astype(np.float32)


def photo(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 40, 3), np.uint8)).save(file, "PNG")
    return file.getvalue()


def test_the_life_of_a_database(place, key, scheme, tmp_path):
    rows, new_key = vectors(3000), encdb.Key.generate()
    with pytest.raises(encdb.DatabaseNotFoundError):
        place.open(key)
    db = place.create(key, dim=DIM, metric="l2", scheme=scheme)
    db.insert(range(3000), rows, metadata=[{"odd": bool(row % 2)} for row in range(3000)])
    db.upsert([0], rows[:1], images=[photo(0)])
    db.delete(range(2000, 3000))
    with pytest.raises(encdb.DatabaseExistsError):
        place.create(key, dim=DIM)
    with pytest.raises(encdb.WrongKeyError):
        place.open(new_key)

    other = place.open(key)
    nearest = np.argsort(np.linalg.norm(rows[:2000] - rows[2500], axis=1))[:5].tolist()
    assert other.search(rows[2500], k=5, exact=True).ids == nearest
    assert other.search(rows[7], k=1, where={"odd": True}).ids == [7]
    db.insert([5000], rows[2500:2501])
    assert other.search(rows[2500], k=1).ids == [5000]
    if scheme != "sealed":
        trapdoors = db.trapdoors(rows[:3])
        batch = db.decrypt(place.host().search_many(trapdoors, k=4), trapdoors)
        assert [ids[0] for ids in batch.ids] == [0, 1, 2]

    db.backup(tmp_path / "backup")
    db.rotate(new_key)
    db.compact()
    for copy in (place.open(new_key), encdb.open(tmp_path / "backup", key)):
        with copy:
            copy.check()
            assert (len(copy), copy.get(0).image()) == (2001, photo(0))


def test_a_host_passes_on_why_it_refuses(place, key, make_db):
    db, stranger = place.create(key, dim=DIM, scheme="aspe"), make_db(dim=DIM, scheme="aspe")
    for each in (db, stranger):
        each.insert(range(50), vectors(50))
    host, query = place.host(), vectors(1)[0]
    with pytest.raises(encdb.TrapdoorError):
        host.search(stranger.trapdoor(query))
    with pytest.raises(ValueError):
        host.search(db.trapdoor(query), k=0)
    with pytest.raises(encdb.ExtractorError):
        host.extract(np.zeros((8, 8, 3), np.uint8))
    old = db.trapdoor(query)
    assert db.decrypt(host.search(old, k=1), old).ids == [0]
    db.rotate(encdb.Key.generate())
    with pytest.raises(encdb.TrapdoorError):
        host.search(old)
    assert db.decrypt(host.search(new := db.trapdoor(query), k=1), new).ids == [0]


def test_eight_racing_writers_lose_no_acknowledged_write(remote, key):
    remote.create(key, dim=DIM)
    start = threading.Barrier(8)

    def write(writer):
        db = remote.open(key)
        start.wait()
        for batch in range(5):
            db.insert([f"{writer}/{batch}/{row}" for row in range(20)], vectors(20, 5 * writer + batch))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    db = remote.open(key)
    db.check()
    assert set(db) == {f"{writer}/{batch}/{row}" for writer in range(8) for batch in range(5) for row in range(20)}


def test_a_batch_is_applied_once_whatever_happens_to_its_commit(remote, proxy, key):
    db = remote.through(proxy.url).create(key, dim=DIM)
    other = remote.open(key)

    def overtaken(request):
        request.forward()
        other.insert([-1], vectors(1))

    for number, fault in enumerate([*FAULTS, overtaken]):
        version = other.version
        proxy.on("commits", fault)
        db.insert(range(10 * number, 10 * number + 10), vectors(10, number))
        assert (proxy.fired, other.version) == (1, version + 1 + (fault is overtaken))
    other.check()
    assert sorted(other) == list(range(-1, 50))


def test_searches_go_on_while_a_writer_replaces_every_block(remote, key):
    rows = vectors(2000)
    db = remote.create(key, dim=DIM)
    db.insert(range(2000), rows)

    def rewrite():
        for _ in range(3):
            db.upsert(range(2000), rows)
            db.compact()

    reader = remote.open(key, cache_bytes=1 << 20)
    with ThreadPoolExecutor(1) as pool:
        writing, row = pool.submit(rewrite), 0
        while not writing.done() or row < 20:
            assert reader.search(rows[row % 2000], k=1).ids == [row % 2000]
            row += 1
        writing.result()


def test_writers_racing_through_a_killed_server_lose_no_acknowledged_write(fresh, key):
    served = fresh("http")
    served.create(key, dim=DIM)
    acknowledged, unknown, halfway = set(), set(), threading.Event()

    def write(writer):
        db = served.open(key, retries=8)
        for batch in range(5 * writer, 5 * writer + 5):
            try:
                db.insert(range(10 * batch, 10 * batch + 10), vectors(10, batch))
                acknowledged.add(batch)
            except encdb.StorageError as error:
                assert "unknown" in str(error)
                unknown.add(batch)
            if len(acknowledged) >= 15:
                halfway.set()

    with ThreadPoolExecutor(8) as pool:
        writing = pool.map(write, range(8))
        assert halfway.wait(120)
        served.server.close()
        served.server.start()
        list(writing)
    db = served.open(key)
    db.check()
    stored = {id // 10 for id in db}
    assert acknowledged <= stored <= acknowledged | unknown
    assert len(db) == 10 * len(stored) and len(unknown) <= 1


def test_a_server_in_front_of_a_bucket(fresh, key, cleanup, tmp_path):
    bucket, rows = fresh("s3"), vectors(100)
    direct = bucket.create(key, dim=DIM, scheme="lwe")
    env = {f"AWS_{name.upper()}": value for name, value in bucket.options.items()}
    server = cleanup.enter_context(Server(bucket.location, tmp_path / "log", env=env))
    served = Place(server.url, {"token": server.token}, cleanup)
    served.open(key).insert(range(50), rows[:50])
    direct.insert(range(50, 100), rows[50:])
    trapdoors = direct.trapdoors(rows[[3, 97]])
    assert direct.decrypt(served.host().search_many(trapdoors, k=1), trapdoors).ids == [[3], [97]]
    served.open(key).check()


def test_the_command_line_needs_only_another_location(fresh, key, tmp_path):
    served, bucket = fresh("http"), fresh("s3")
    key.save(tmp_path / "key")
    np.save(tmp_path / "rows.npy", vectors(50))
    env = {f"AWS_{name.upper()}": value for name, value in bucket.options.items()}
    env |= {"ENCDB_TOKEN": served.server.token, "ENCDB_KEY": str(tmp_path / "key")}
    for command in (
        ["init", served.location, "--dim", str(DIM)],
        ["add", served.location, tmp_path / "rows.npy"],
        ["copy", served.location, bucket.location],
    ):
        subprocess.run([sys.executable, "-m", "encdb", *command], env=os.environ | env, check=True)
    assert bucket.open(key).search(vectors(50)[7], k=1).ids == [7]
