"""Killed writers, full disks, and damaged blocks and files."""

import os
import resource
import shutil
import threading
from contextlib import closing
from pathlib import Path

import lmdb
import numpy as np
import pytest

import encdb
from bench import faults
from encdb.engine.blocks import BlockWriter
from encdb.engine.indexer import Indexer
from encdb.storage import local
from encdb.storage.local import LocalStore
from tests.processes import in_child
from tests.storage.blocks import commit, contents

ROWS = np.random.default_rng(0).normal(size=(400, 16)).astype(np.float32)


def test_a_killed_writer_loses_nothing_acknowledged_and_leaves_no_part_of_a_batch(tmp_path):
    outcomes = faults.run(tmp_path, kills=24, seed=0)
    assert {operation for operation, _ in outcomes} == set(faults.OPERATIONS)


def test_the_kill_test_would_notice_a_lost_or_partial_write(make_db, key):
    step = faults.plan("insert", before := faults.State(key), np.random.default_rng(0))
    db = make_db(dim=faults.DIM)
    assert faults.recover(Path(db.location), [before, step.after]) is before
    with pytest.raises(RuntimeError, match="lost"):
        faults.recover(Path(db.location), [step.after])
    faults.Step("insert", {0: step.batch[0]}, step.after).apply(db)
    with pytest.raises(RuntimeError, match="other records"):
        faults.recover(Path(db.location), [before, step.after])


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.mark.parametrize("stage_bytes", [local.STAGE_BYTES, 20_000])
@pytest.mark.parametrize("operation", ["insert", "compact", "rotate", "backup"])
def test_a_full_disk_gives_a_clear_error_and_leaves_the_last_commit(make_db, key, monkeypatch, operation, stage_bytes):
    monkeypatch.setattr(local, "STAGE_BYTES", stage_bytes)
    with make_db(dim=16) as db:
        db.insert(range(400), ROWS, [os.urandom(1000)] * 400, [{"text": "x" * 2000}] * 400)
        db.delete([0])
        db.compact()
        db.delete([1])
    work = {
        "insert": lambda db: db.insert([-1], ROWS[:1], [bytes(3_000_000)]),
        "compact": lambda db: db.compact(),
        "rotate": lambda db: db.rotate(encdb.Key.generate()),
        "backup": lambda db: db.backup(db.location + ".backup"),
    }[operation]

    def fill():
        other = encdb.open(db.location, key)
        version = other.version
        limit_files(200_000 + (operation != "backup") * (Path(db.location) / "data.mdb").stat().st_size)
        with pytest.raises(encdb.StorageError, match="disk is full"):
            work(other)
        other.check()
        assert (other.version, len(other), other.search(ROWS[5], 1).ids) == (version, 398, [5])
        limit_files(resource.RLIM_INFINITY)
        work(other)
        other.check()

    in_child(fill)


def test_a_rotation_that_cannot_compact_says_that_it_has_rotated(make_db, key, monkeypatch):
    with make_db(dim=16) as db:
        db.insert(range(400), ROWS)
    compact, new_key = LocalStore.compact, encdb.Key.generate()

    def rotate():
        monkeypatch.setattr(LocalStore, "compact", lambda store: (limit_files(10_000), compact(store)))
        with pytest.warns(UserWarning, match=r"rotated, but.*disk is full"):
            encdb.open(db.location, key).rotate(new_key)
        assert "compacted.mdb" not in os.listdir(db.location)

    in_child(rotate)
    with encdb.open(db.location, new_key) as rotated:
        rotated.check()


def answers(location, key):
    """Each way of reading a database, from a cold start: what it gave, or None for an `IntegrityError`."""

    def through_host(db, **how):
        with encdb.Host(location) as host:
            trapdoor = db.trapdoor(ROWS[0])
            return db.decrypt(host.search(trapdoor, 400, **how), trapdoor).ids

    found = []
    with encdb.open(location, key) as db:
        reads = [
            lambda: db.search(ROWS[0], 400, probes=400).ids,
            lambda: db.search(ROWS[0], 5, where={"n": {"$lt": 50}}).ids,
            lambda: [
                (r.vector.tobytes(), r.metadata, r.has_image and r.image()) for r in db.get_many(range(0, 400, 7))
            ],
            lambda: db.check() or "sound",
        ]
        for read in reads + [lambda: through_host(db, probes=400)] * (db.scheme != "sealed"):
            try:
                found.append(read())
            except encdb.IntegrityError:
                found.append(None)
    return found


@pytest.fixture
def aged(make_db, key, scheme):
    """A closed database with pages, a log and images; a store on it; and blocks that it has dropped."""
    db = make_db(dim=16, scheme=scheme, leaf_size=100)
    with db, closing(LocalStore(db.location)) as store:
        db.insert(range(400), ROWS[::-1])
        stale = contents(store)
        db.upsert(range(400), ROWS, [b"image 0", *[None] * 6, b"image 7", *[None] * 392])
        db.upsert(range(20, 70), ROWS[20:70], metadata=[{"n": n} for n in range(20, 70)])
        db.close()
        yield db.location, store, list(stale.values())


def test_any_flipped_swapped_stale_or_missing_block_gives_an_error_and_never_a_wrong_answer(aged, key):
    location, store, stale = aged
    blocks, root, sound = contents(store), store.root(), answers(location, key)
    assert None not in sound
    names, rng = list(blocks), np.random.default_rng(0)
    for number, (name, block) in enumerate(blocks.items()):
        flipped = bytearray(block)
        flipped[rng.integers(len(block))] ^= 1 << rng.integers(8)
        alike = min(stale, key=lambda old: abs(len(old) - len(block)))
        for damaged in ([bytes(flipped), blocks[names[number - 1]], alike, block[:-1]][number % 4], None):
            commit(store, damaged and {name: damaged}, [] if damaged else [name], root)
            found = answers(location, key)
            assert found[3] is None, "check() must find it"
            assert all(each in (None, right) for each, right in zip(found, sound, strict=True))
        commit(store, {name: block}, root=root)
    assert answers(location, key) == sound


def test_a_write_on_damaged_data_fails_and_a_backup_refuses_it(aged, key, tmp_path):
    location, store, _ = aged
    root = commit(store, {name: block[::-1] for name, block in contents(store).items()}, root=store.root())
    with encdb.open(location, key) as db:
        for write in (lambda: db.upsert([1], ROWS[:1]), lambda: db.rotate(key), lambda: db.backup(tmp_path / "b")):
            with pytest.raises(encdb.IntegrityError):
                write()
    assert store.root() == root


def test_check_finds_a_stray_block(aged, key):
    location, store, stale = aged
    commit(store, {encdb.storage.base.block_name(stale[0]): stale[0]}, root=store.root())
    with encdb.open(location, key) as db, pytest.raises(encdb.IntegrityError, match="stray"):
        db.check()


def test_a_root_with_any_byte_flipped_or_cut_short_is_an_integrity_error(make_db, key):
    db = make_db(dim=4, scheme="lwe")
    with closing(LocalStore(db.location)) as store:
        root = store.root()
        flips = [root[:n] + bytes([root[n] ^ 2]) + root[n + 1 :] for n in (*range(100), *range(100, len(root), 41))]
        for damaged in (*flips, root[:-1], root[:50], root + b"\0"):
            commit(store, root=damaged)
            for use in (lambda: encdb.open(db.location, key), lambda: encdb.Host(db.location), lambda: len(db)):
                with pytest.raises(encdb.IntegrityError):
                    use()
        commit(store, root=root)


def test_a_lost_root_is_damage_and_not_a_place_to_create_a_database(make_db, key):
    with make_db(dim=16) as db:
        db.insert(range(400), ROWS)
    with lmdb.open(db.location) as env, env.begin(write=True) as txn:
        txn.delete(b"root")
    for use in (lambda: encdb.open(db.location, key), lambda: encdb.create(db.location, key, dim=1)):
        with pytest.raises(encdb.IntegrityError):
            use()


def test_a_rollback_is_found_by_an_open_handle_and_by_min_version(make_db, key, tmp_path):
    db = make_db(dim=16)
    db.backup(tmp_path / "old")
    with closing(LocalStore(db.location)) as store:
        old = store.root()
        db.insert([1], ROWS[:1])
        version, new = db.version, store.root()
        commit(store, root=old)
        for use in (lambda: len(db), lambda: db.insert([2], ROWS[:1]), lambda: db.search(ROWS[0])):
            with pytest.raises(encdb.RollbackError):
                use()
        commit(store, root=new)
    with pytest.raises(encdb.RollbackError):
        encdb.open(tmp_path / "old", key, min_version=version)
    db.compact()
    db.rotate(key)
    with encdb.open(db.location, key, min_version=version + 2) as later:
        assert later.version == version + 2


def test_another_database_under_the_same_key_cannot_take_the_place_of_an_open_one(make_db):
    db, other = make_db(dim=16), make_db(dim=16)
    other.insert([1], ROWS[:1])
    with closing(LocalStore(db.location)) as store, closing(LocalStore(other.location)) as source:
        commit(store, contents(source), root=source.root())
    with db, pytest.raises(encdb.IntegrityError):
        len(db)


def test_a_truncated_or_overwritten_file_gives_an_error_and_no_signal(make_db, key, tmp_path):
    with make_db(dim=16) as db:
        db.insert(range(400), ROWS, [b"image"] * 400)
        db.compact()
    data = (Path(db.location) / "data.mdb").read_bytes()
    cuts = [
        data[:size] for size in (0, 1, 100, 4096, 8191, 8192, 12288, len(data) // 2, len(data) - 4096, len(data) - 1)
    ]

    def open_each():
        for damaged in (*cuts, bytes(len(data)), os.urandom(len(data)), data[:8192] + bytes(len(data) - 8192)):
            shutil.rmtree(tmp_path / "cut", ignore_errors=True)
            (tmp_path / "cut").mkdir()
            (tmp_path / "cut/data.mdb").write_bytes(damaged)
            for use in (lambda: encdb.open(tmp_path / "cut", key), lambda: encdb.Host(tmp_path / "cut")):
                with pytest.raises(encdb.IntegrityError):
                    use()

    in_child(open_each)


def test_an_interrupted_load_stops_the_thread_that_seals_its_records(make_db, monkeypatch):
    db, sealing, interrupted, blocks = make_db(dim=256), threading.Event(), threading.Event(), []
    put, abandon = BlockWriter.put, BlockWriter.abandon

    def slow_put(writer, kind, *parts):
        if kind == "records":
            sealing.set()
            assert interrupted.wait(30)
            blocks.append(kind)
        return put(writer, kind, *parts)

    def interrupt(*arguments):
        assert sealing.wait(30)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(BlockWriter, "put", slow_put)
        patch.setattr(BlockWriter, "abandon", lambda writer: (abandon(writer), interrupted.set()))
        patch.setattr(Indexer, "add", interrupt)
        with pytest.raises(KeyboardInterrupt):
            db.insert(range(1000), np.ones((1000, 256)))
    assert (len(blocks), len(db)) == (1, 0)
