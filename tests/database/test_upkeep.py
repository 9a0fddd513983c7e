import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import encdb
from encdb.engine import writes
from tests.photos import Swatch, photo
from tests.processes import Child, race

ROWS = np.random.default_rng(0).normal(size=(6000, 16)).astype(np.float32)


def everything(db):
    return {r.id: (r.vector.tobytes(), r.metadata, r.has_image and (r.image(), r.thumbnail())) for r in db.records()}


def file_size(db):
    return (Path(db.location) / "data.mdb").stat().st_size


@pytest.fixture
def db(make_db, scheme):
    db = make_db(dim=16, scheme=scheme, leaf_size=10)
    images = [b"image %d" % n if n % 3 else None for n in range(200)]
    db.insert(range(200), ROWS[:200], images, [{"n": n} for n in range(200)], thumbnails=images)
    return db


def test_the_file_shrinks_to_the_size_of_a_fresh_one(make_db, scheme):
    db, fresh = make_db(dim=16, scheme=scheme), make_db(dim=16, scheme=scheme)
    db.insert(range(6000), ROWS)
    fresh.insert(range(0, 6000, 10), ROWS[::10])
    fresh.compact()
    db.delete([n for n in range(6000) if n % 10])
    before = file_size(db)
    db.compact()
    assert file_size(db) < min(before / 3, 1.2 * file_size(fresh))
    assert everything(db) == everything(fresh)


def test_compact_refuses_and_rotate_warns_while_another_process_has_it_open(db, key):
    def other():
        yield len(db)
        yield everything(db)
        with pytest.raises(encdb.WrongKeyError):
            len(db)
        yield

    db.delete([0])
    with Child(other) as child:
        next(child)
        with pytest.raises(encdb.BusyError):
            db.compact()
        assert next(child) == everything(db)
        with pytest.warns(UserWarning, match="rotated, but"):
            db.rotate(encdb.Key.generate())
        next(child)
    db.compact()


@pytest.mark.parametrize("target", ["sealed", "lwe", "aspe"])
def test_rotation_keeps_every_record_under_any_change_of_scheme(db, key, target):
    before, hit, new_key = everything(db), db.search(ROWS[1])[0], encdb.Key.generate()
    db.rotate(new_key, scheme=target)
    assert (db.scheme, everything(db), hit.image()) == (target, before, b"image 1")
    with pytest.raises(encdb.WrongKeyError):
        encdb.open(db.location, key)
    with encdb.open(db.location, new_key) as again:
        assert again.search(ROWS[5], 1, probes=3).ids == [5]


def test_rewrites_that_take_several_slabs(make_db, monkeypatch):
    monkeypatch.setattr(writes, "_LEAST_SLAB_BYTES", 10_000)
    monkeypatch.setattr(writes, "EXACT_ROWS", 0)  # so that compaction keeps the tree, as it does a large one
    db = make_db(dim=16, metric="l2", leaf_size=30, cache_bytes=60_000)
    db.insert(range(600), ROWS[:600], [b"image", *[None] * 599])
    db.delete(range(1, 600, 7))
    before = everything(db)
    for rewrite in (db.compact, lambda: db.rotate(encdb.Key.generate(), scheme="lwe")):
        rewrite()
        db.check()
        assert everything(db) == before
    db.insert(range(600, 1400), ROWS[600:1400] * 1000 + 1e5)
    assert db.search(ROWS[2], 1, exact=True).ids == [2]


@pytest.mark.parametrize("operation", ["insert", "delete", "compact", "rotate"])
def test_an_interrupted_write_leaves_the_handle_usable_and_the_data_as_it_was(db, key, monkeypatch, operation):
    def interrupt(*_):
        raise KeyboardInterrupt

    work = {
        "insert": lambda: db.upsert(range(150, 400), ROWS[1000:1250]),
        "delete": lambda: db.delete(range(100)),
        "compact": db.compact,
        "rotate": lambda: db.rotate(encdb.Key.generate()),
    }[operation]
    before, nearest = everything(db), db.search(ROWS[0], 200, probes=1000).ids
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("encdb.engine.draft.seal_root", interrupt)
        work()
    db.check()
    assert (everything(db), db.search(ROWS[0], 200, probes=1000).ids) == (before, nearest)
    encdb.open(db.location, key).close()
    work()


def test_a_backup_under_a_busy_writer_is_one_whole_version(db, key, tmp_path):
    def write():
        db.upsert(range(30), ROWS[:30], metadata=[{"version": db.version + 1}] * 30)

    write()
    race(lambda: [db.backup(tmp_path / f"backup{n}") for n in range(3)], write)
    for n in range(3):
        with encdb.open(tmp_path / f"backup{n}", key) as backup:
            backup.check()
            assert (len(backup), backup.count({"version": backup.version})) == (200, 30)


def test_a_backup_is_private_independent_and_never_overwrites(db, key, tmp_path):
    target = tmp_path / "new" / "backup"
    db.backup(target)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (target, *target.iterdir())} == {0o700, 0o600}
    for taken in (target, db.location, tmp_path):
        with pytest.raises(encdb.DatabaseExistsError):
            db.backup(taken)
    with encdb.open(target, key, min_version=db.version) as backup:
        assert everything(backup) == everything(db)
        backup.delete([1])
    assert db.get(1).image() == b"image 1"


def test_an_export_holds_every_record_in_plain_files(db, tmp_path):
    assert db.export(tmp_path / "out") == 200
    lines = [json.loads(line) for line in (tmp_path / "out/records.jsonl").read_text().splitlines()]
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o700
    assert sorted(line["id"] for line in lines) == list(range(200))
    for line, vector in zip(lines, np.load(tmp_path / "out/vectors.npy"), strict=True):
        id, image = line["id"], "image" in line and (tmp_path / "out" / line["image"]).read_bytes()
        assert (vector.tobytes(), line["metadata"], image) == (
            ROWS[id].tobytes(),
            {"n": id},
            id % 3 and b"image %d" % id,
        )
    assert db.export(tmp_path / "none", where={"n": -1}) == 0
    assert np.load(tmp_path / "none/vectors.npy").shape == (0, 16)


def test_an_export_stays_in_its_folder_whatever_the_ids(make_db, tmp_path):
    ids = ["../../up.jpg", "/etc/x", "-rf", "a\nb", "", ".", "\udc80", "A", "a", "\U0001d400" * 900, "$(x).sh"]
    db = make_db(dim=1)
    db.insert(ids, np.ones((len(ids), 1)), [photo(0)] * len(ids))
    db.export(tmp_path / "in/out")
    lines = [json.loads(line) for line in (tmp_path / "in/out/records.jsonl").read_text().splitlines()]
    assert [line["id"] for line in lines] == ids
    assert sorted((tmp_path / "in/out" / line["image"]) for line in lines) == sorted(tmp_path.rglob("*.jpg"))
    assert len({line["image"].lower() for line in lines}) == len(os.listdir(tmp_path / "in/out/images")) == len(ids)


def test_an_export_that_fails_leaves_no_plaintext_and_replaces_nothing(db, tmp_path):
    (tmp_path / "exports/taken").mkdir(parents=True)
    (tmp_path / "exports/taken/mine").touch()
    with pytest.raises(FileExistsError):
        db.export(tmp_path / "exports/taken")
    with encdb.open(db.location, db.grant("search")) as user:
        for folder in ("out", "empty"):
            (tmp_path / "exports/empty").mkdir(exist_ok=True)
            with pytest.raises(encdb.AccessError):
                user.export(tmp_path / "exports" / folder)
    assert sorted(path.name for path in (tmp_path / "exports").rglob("*")) == ["empty", "mine", "taken"]


def test_an_export_into_the_empty_current_folder_is_seen_from_there(db, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    db.export(".")
    assert sorted(os.listdir()) == ["images", "records.jsonl", "vectors.npy"]


def test_a_metadata_update_leaves_the_image_alone(make_db):
    db = make_db(dim=1)
    db.insert([1], [[1]], [os.urandom(3_000_000)])
    before = {name for name, size in db._owner.store.sizes().items() if size > 500_000}
    db.update_metadata([1], [{"a": 1}])
    assert len(before) == 3
    assert before <= db._owner.store.sizes().keys()


def test_an_image_that_was_deleted_since_its_search_is_a_key_error(db):
    hit = db.search(ROWS[1], 1)[0]
    db.delete(1)
    with pytest.raises(KeyError):
        hit.image()


def test_a_grant_changes_nothing(db):
    version = db.version
    with encdb.open(db.location, db.grant("read")) as user:
        assert everything(user) == everything(db)
        user.check()
        for write in (
            lambda: user.insert([-1], ROWS[:1]),
            lambda: user.delete([1]),
            lambda: user.update_metadata([1], [{}]),
            user.compact,
            lambda: user.rotate(encdb.Key.generate()),
            lambda: user.grant("read"),
            lambda: db.rotate(db.grant("read")),
        ):
            with pytest.raises(encdb.AccessError):
                write()
    assert db.version == version


def test_stats(db, make_db):
    stats = db.stats()
    assert [stats[name] for name in ("records", "images", "dim", "scheme", "version")] == [200, 133, 16, db.scheme, 2]
    assert 10 <= stats["leaves"] <= 60
    assert 0 < stats["index_bytes"] < stats["bytes"] < file_size(db)
    empty = json.loads(json.dumps(make_db(extractor=Swatch()).stats()))
    assert [empty[name] for name in ("records", "leaves", "depth", "extractor")] == [0, 0, 0, "swatch"]


@pytest.mark.parametrize("change", ["remove", "alter"])
@pytest.mark.parametrize("kind", ["ids", "homes", "sizes", "leaves", "tree"])
def test_check_finds_a_table_that_disagrees_with_the_records(make_db, kind, change):
    def spoil(write):
        draft = write.draft()
        table = draft.tables[kind]
        keys, values, _ = table.read().take(np.array([0]))
        draft.tables[kind] = table.remove(keys) if change == "remove" else table.put(keys, values ^ 0x55)
        return draft.commit()

    with make_db(dim=16, leaf_size=30) as db:
        db.insert(range(200), ROWS[:200])
        db._owner.write(spoil)
        with pytest.raises(encdb.IntegrityError):
            db.check()
