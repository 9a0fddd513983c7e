"""Bad input is refused by name and writes nothing; odd input that is legal comes back as it went in."""

import datetime
import enum
import os

import numpy as np
import pytest

import encdb
from encdb import inputs
from encdb.engine import root
from tests.photos import Swatch, photo

GOOD = [[1.0, 2.0, 3.0]] * 4


def with_row(row, good=GOOD):
    return [*good[:2], row, *good[3:]]


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value


def containing_itself():
    value = []
    value += [value, value]
    return {"a": value}


IDS, NONE = ["a", "b", "c", "d"], [None] * 4
BAD_ROWS = {
    "NaN": {"vectors": with_row([1, np.nan, 3])},
    "infinity": {"vectors": with_row([1, 2, -np.inf])},
    "too large for float32": {"vectors": with_row([1e39, 0, 0])},
    "dimension is 3": {"vectors": with_row([1, 2])},
    "zero vector": {"vectors": with_row([0, -0.0, 1e-60])},
    "numbers": {"vectors": with_row([1, None, 3])},
    "repeats row 0": {"ids": with_row("a", IDS)},
    "all strings or all integers": {"ids": with_row(3, IDS)},
    "not float": {"ids": with_row(1.0, IDS)},
    "not bytes": {"ids": with_row(b"c", IDS)},
    "4,096 bytes": {"ids": with_row("é" * 2049, IDS)},
    "must be a dict": {"metadata": with_row("text", NONE)},
    "not a string": {"metadata": with_row({1: 2}, NONE)},
    "holds a date": {"metadata": with_row({"a": datetime.date(2020, 1, 1)}, NONE)},
    "64 bits": {"metadata": with_row({"a": [2**64]}, NONE)},
    "beyond 64": {"metadata": with_row({"a": -(2**63) - 1}, NONE)},
    "nested": {"metadata": with_row(nested(inputs.MAX_METADATA_DEPTH + 1), NONE)},
    "deep": {"metadata": with_row(containing_itself(), NONE)},
    "larger": {"metadata": with_row({"a": "é" * 70_000}, NONE)},
    "larger than": {"metadata": with_row({"a": ["x" * 100_000] * 100_000}, NONE)},
    "131,072": {"metadata": with_row({"a": np.broadcast_to(0, (10**6, 10**6))}, NONE)},
    "No such file": {"images": with_row("/no/such/photo.jpg", [b"image"] * 4)},
    "not int": {"images": with_row(5, [b"image"] * 4)},
}


@pytest.fixture
def db(make_db):
    db = make_db(dim=3)
    db.insert(["present"], GOOD[:1])
    yield db
    if not db.closed:
        assert (db.version, list(db)) == (2, ["present"])


@pytest.mark.parametrize("cause", BAD_ROWS)
@pytest.mark.parametrize("write", ["insert", "upsert"])
def test_a_bad_row_is_named_and_its_batch_is_not_written(db, write, cause):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=f"row 2.*{cause}"):
        getattr(db, write)(**{"ids": IDS, "vectors": GOOD} | BAD_ROWS[cause])


def test_an_id_that_is_present_or_of_the_other_kind_is_named(db):
    with pytest.raises(ValueError, match=r"row 2.*'present'"):
        db.insert(with_row("present", IDS), GOOD)
    with pytest.raises(TypeError, match="row 0"):
        db.upsert([1], GOOD[:1])


@pytest.mark.parametrize("damaged", [b"", b"not an image", photo(2)[:400]], ids=["empty", "text", "truncated"])
def test_an_undecodable_image_is_named_and_its_batch_is_not_written(make_db, scheme, damaged):
    db = make_db(extractor=Swatch(), scheme=scheme)
    with pytest.raises(encdb.ImageError, match="row 2"):
        db.insert(IDS, images=with_row(damaged, [photo(0)] * 4))
    assert (db.version, len(db)) == (1, 0)
    with pytest.raises(encdb.ImageError):
        db.search(damaged)


CALLS = {
    "no vectors": lambda db: db.insert(IDS),
    "fewer vectors": lambda db: db.insert(IDS, GOOD[:3]),
    "no ids": lambda db: db.insert([], GOOD),
    "one flat vector": lambda db: db.insert(["a"], GOOD[0]),
    "wide matrix": lambda db: db.insert(IDS, np.ones((4, 4))),
    "a generator of vectors": lambda db: db.insert(IDS, iter(GOOD)),
    "complex": lambda db: db.insert(IDS, np.ones((4, 3), complex)),
    "text vectors": lambda db: db.insert(IDS, [["1", "2", "3"]] * 4),
    "one str for ids": lambda db: db.insert("abcd", GOOD),
    "a set of ids": lambda db: db.insert(set(IDS), GOOD),
    "bool ids": lambda db: db.insert(np.array([True, False]), GOOD[:2]),
    "ids in a column": lambda db: db.insert(np.array([IDS]).T, GOOD),
    "one dict for metadata": lambda db: db.insert(IDS, GOOD, metadata=dict.fromkeys(IDS)),
    "short metadata": lambda db: db.insert(IDS, GOOD, metadata=[{}]),
    "one path for images": lambda db: db.insert(IDS, GOOD, "abcd"),
    "thumbnails alone": lambda db: db.insert(IDS, GOOD, thumbnails=[b"x"] * 4),
    "codes with no hash": lambda db: db.insert(IDS, GOOD, codes=np.ones((4, 32), bool)),
    "delete nothing": lambda db: db.delete(),
    "delete both": lambda db: db.delete(["present"], where={"a": 1}),
    "update with a dict": lambda db: db.update_metadata(["present"], {"a": 1}),
    "k 0": lambda db: db.search(GOOD[0], 0),
    "k huge": lambda db: db.search(GOOD[0], inputs.MAX_K + 1),
    "k float": lambda db: db.search_many(GOOD, 1.5),
    "probes 0": lambda db: db.search(GOOD[0], probes=0),
    "threads 0": lambda db: db.search_many(GOOD, threads=0),
    "max_distance NaN": lambda db: db.search(GOOD[0], max_distance=np.nan),
    "no query": lambda db: db.search(),
    "query and like": lambda db: db.search(GOOD[0], like="present"),
    "scalar query": lambda db: db.search(5),
    "matrix query": lambda db: db.search(GOOD),
    "flat queries": lambda db: db.search_many(GOOD[0]),
    "short query": lambda db: db.search(np.ones(2, np.float32)),
    "zero query": lambda db: db.search(np.zeros(3, np.float32)),
    "NaN query": lambda db: db.search(np.full(3, np.nan, np.float32)),
    "unknown role": lambda db: db.grant("write"),
    "rotate to bytes": lambda db: db.rotate(bytes(32)),
    "rotate to no scheme": lambda db: db.rotate(encdb.Key.generate(), scheme="rot13"),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_bad_call_raises_and_changes_nothing(db, call):
    with pytest.raises((ValueError, TypeError)):
        CALLS[call](db)


def test_a_bad_query_in_a_batch_is_named(db):
    with pytest.raises(ValueError, match="query 2 holds NaN"):
        db.search_many(with_row([np.nan, 0, 0]))
    with pytest.raises(ValueError, match=r"query 0 has shape \(2,\)"):
        db.search_many([[1, 2], *GOOD])


def test_a_missing_id_is_a_key_error_and_images_need_an_extractor(db):
    for use in (db.get_many, db.delete, db.image_keys, lambda ids: db.update_metadata(ids, [{}, {}])):
        with pytest.raises(KeyError, match="absent"):
            use(["present", "absent"])
    with pytest.raises(KeyError):
        db.get("present").image()
    assert not any(each in db for each in (1, 1.5, None, b"present", "x" * 10_000, ["present"]))
    with pytest.raises(encdb.ExtractorError):
        db.insert(["a"], images=[photo(0)])


def test_each_way_of_failing_to_open_has_its_own_error(db, key, tmp_path, make_db, monkeypatch):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(encdb.WrongKeyError):
        encdb.open(db.location, encdb.Key.generate())
    with pytest.raises(encdb.WrongKeyError):
        encdb.open(db.location, make_db(dim=3).grant("read"))
    with pytest.raises(encdb.TrapdoorError):
        db.search(make_db(dim=3).trapdoor(GOOD[0]))
    for path in (tmp_path / "absent", tmp_path, tmp_path / "file"):
        with pytest.raises(encdb.DatabaseNotFoundError):
            encdb.open(path, key)
    for path in (db.location, tmp_path, tmp_path / "file"):
        with pytest.raises(encdb.DatabaseExistsError):
            encdb.create(path, key, dim=3)
    assert not (tmp_path / "absent").exists()

    with monkeypatch.context() as newer:
        newer.setattr(root, "FORMAT", root.FORMAT + 1)
        encdb.create(tmp_path / "newer", key, dim=3).close()
    for use in (lambda: encdb.open(tmp_path / "newer", key), lambda: encdb.Host(tmp_path / "newer")):
        with pytest.raises(encdb.FormatVersionError, match="upgrade"):
            use()


@pytest.mark.parametrize(
    "options",
    [
        {"dim": None},
        {"dim": 0},
        {"dim": 8193},
        {"dim": 4097, "scheme": "lwe"},
        {"dim": 3.0},
        {"metric": "dot"},
        {"scheme": "LWE!"},
        {"epsilon": 0},
        {"epsilon": np.nan},
        {"leaf_size": 1},
        {"cache_bytes": 0},
        {"published": True},
        {"preset": "none"},
        {"dimension": 3},
        {"extractor": Swatch()},
        {"key": "password"},
    ],
    ids=repr,
)
def test_bad_settings_leave_no_folder(tmp_path, key, options):
    with pytest.raises((ValueError, TypeError)):
        encdb.create(tmp_path / "db", **{"key": key, "dim": 3} | options)
    assert os.listdir(tmp_path) == []


def test_a_closed_database_says_so(db):
    record, hits = db.get("present"), db.search(GOOD[0])
    db.close()
    db.close()
    reads = (len, list, lambda db: db.get("present"), lambda db: db.search(GOOD[0]), lambda db: "a" in db)
    writes = (lambda db: db.insert(["a"], GOOD[:1]), lambda db: db.delete("present"), lambda db: db.compact())
    for use in (*reads, *writes, lambda db: db.check(), lambda db: db.backup(db.location + ".backup")):
        with pytest.raises(encdb.DatabaseClosedError):
            use(db)
    assert (record.vector.tolist(), record.metadata, hits.ids) == (GOOD[0], {}, ["present"])


@pytest.mark.parametrize(
    "ids",
    [[0, -1, 2**63 - 1, -(2**63)], ["", "\0", "a\0", "a", "é", "e\u0301", "\udc80", "../x", "1", "é" * 2048]],
    ids=["int", "str"],
)
def test_odd_ids_come_back_exactly(make_db, scheme, key, ids):
    with make_db(dim=1, metric="l2", scheme=scheme) as db:
        db.insert(ids, np.arange(len(ids))[:, None])
    with encdb.open(db.location, key) as db:
        assert list(db) == db.search([0], len(ids)).ids == [record.id for record in db.get_many(ids)] == ids
        assert {type(each) for each in db} == {db.id_type}


def test_odd_metadata_comes_back_in_plain_types(make_db):
    class Colour(enum.StrEnum):
        RED = "red"

    same = {"": None, "$x": [[], {}], "big": 2**64 - 1, "text": "\udc80\0", "inf": float("inf"), "no": False}
    given = {"tuple": (1, 2), "array": np.eye(2, dtype=int), "f": np.float32(0.5), "b": np.True_, "enum": Colour.RED}
    plain = {"tuple": [1, 2], "array": [[1, 0], [0, 1]], "f": 0.5, "b": True, "enum": "red"}
    largest = [nested(inputs.MAX_METADATA_DEPTH), {"a": "x" * (inputs.MAX_METADATA_BYTES - 8)}]
    db = make_db(dim=1)
    db.insert(range(4), np.ones((4, 1)), metadata=[same, given, *largest])
    assert repr([record.metadata for record in db.records()]) == repr([same, plain, *largest])


@pytest.mark.parametrize("scheme", ["sealed", "aspe"])
def test_a_group_of_the_largest_records_fits_the_blocks_that_any_store_takes(make_db, scheme):
    db = make_db(dim=1, scheme=scheme)
    ids = [f"{n:0{inputs.MAX_ID_BYTES}}" for n in range(64)]
    db.insert(ids, np.ones((64, 1)), metadata=[{"a": "x" * (inputs.MAX_METADATA_BYTES - 8)}] * 64)
    assert max(db._owner.store.sizes().values()) <= encdb.storage.base.MAX_BLOCK_BYTES


def test_vectors_in_any_layout_and_ids_from_any_iterable(make_db):
    rows = np.arange(1, 13).reshape(4, 3)
    frozen = np.frombuffer(b"\0" + rows.astype("<f4").tobytes(), "<f4", offset=1).reshape(4, 3)
    layouts = [rows.astype(kind) for kind in (np.uint8, np.float16, ">f4", np.float64)]
    layouts += [np.asfortranarray(rows, np.float32), np.repeat(rows, 2, 1).astype("f4")[:, ::2], frozen, list(rows)]
    layouts += [rows.astype(object), np.fromiter(rows, object)]
    iterables = [range(4), iter(range(4)), np.arange(4, dtype=np.uint64), list(np.arange(4)), dict.fromkeys(range(4))]
    db = make_db(dim=3, metric="l2")
    for number, vectors in enumerate(layouts):
        db.upsert(iterables[number] if number < len(iterables) else range(4), vectors)
        assert [record.vector.tolist() for record in db.get_many(range(4))] == rows.tolist()
        assert db.search_many(vectors, 1).ids == [db.search(each, 1).ids for each in vectors] == [[0], [1], [2], [3]]


def test_nothing_given_or_returned_is_shared_with_the_database(make_db):
    db, vectors, metadata = make_db(dim=3, metric="l2"), np.float32(GOOD[:1]), [{"a": [1]}]
    db.insert([1], vectors, metadata=metadata)
    trapdoor = db.trapdoor(vectors[0])
    record = db.get(1)
    vectors[:] = record.vector[:] = 9
    metadata[0]["a"].append(2)
    record.metadata["a"].append(3)
    assert (db.get(1).vector.tolist(), db.get(1).metadata, db.search(trapdoor)[0].distance) == (GOOD[0], {"a": [1]}, 0)
