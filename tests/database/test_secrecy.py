"""What the files, a host and a printed object give away."""

import copy
import logging
import os
import pickle
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from cryptography.exceptions import InvalidTag

import encdb
from encdb.crypto.sealing import padded_size
from encdb.storage.local import LocalStore
from tests.format_reader import INDEX_KINDS, RECORD_KINDS, Reader, read_folder, unpack
from tests.photos import Swatch, photo

COUNT = 300


class Fitted(Swatch):
    dim = 24

    def __init__(self, **options):
        super().__init__(**options)
        self.state = {"codebook": np.frombuffer(b"planted codebook", np.uint8)}


class Plants:
    """Records of which every part is easy to look for."""

    def __init__(self, id_type=str):
        rng = np.random.default_rng(0)
        self.ids = [f"planted-id-{n:04}" if id_type is str else 0x1122334455660000 + n for n in range(COUNT)]
        self.vectors = rng.normal(size=(COUNT, 24)).astype(np.float32)
        self.images = [b"planted image " + rng.bytes(200) for _ in range(COUNT)]
        self.metadata = [{"planted field": f"planted-value-{n:04}"} for n in range(COUNT)]

    def insert(self, db):
        """In bulk and then one by one, so that they lie in pages, in the log and in the root."""
        for part in (slice(COUNT - 3), *(slice(n, n + 1) for n in range(COUNT - 3, COUNT))):
            parts = self.ids[part], self.vectors[part], self.images[part], self.metadata[part]
            db.insert(*parts, thumbnails=[b"planted thumbnail"] * len(self.ids[part]))

    def traces(self, row):
        id, vector = self.ids[row], self.vectors[row]
        ids = [id.encode()] if isinstance(id, str) else [id.to_bytes(8, order) for order in ("big", "little")]
        values = [vector[:3].tobytes(), vector[-3:].tobytes(), vector[:2].astype(np.float64).tobytes()]
        return [*ids, *values, self.images[row][-16:], self.metadata[row]["planted field"].encode()]

    def found_in(self, data, rows=range(0, COUNT, 13)):
        return [trace for row in (*rows, COUNT - 1) for trace in self.traces(row) if trace in data]


def files_of(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("id_type", [int, str])
def test_the_files_hold_no_id_metadata_vector_image_setting_or_key(make_db, key, scheme, id_type):
    plants = Plants(id_type)
    with make_db(extractor=Fitted(), scheme=scheme, leaf_size=10) as db:
        plants.insert(db)
    reader, files = Reader(db.location, key.to_bytes()), files_of(db.location)
    assert len(plants.found_in(reader.read_everything(), [0])) == 10, "the search would miss a leak"
    assert plants.found_in(files) == []
    words = [b"planted", b"cosine", b"swatch", b"leaf_size", b"sealed", b"version"]
    assert [each for each in (key.to_bytes(), *reader.keys.values(), *words) if each in files] == []
    assert all(len(block) == padded_size(len(block)) for block in reader.blocks.values())
    counts = np.bincount(np.frombuffer(b"".join(block[24:] for block in reader.blocks.values()), np.uint8))
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 420  # chi-squared: 255 +- 23 for random bytes


def test_the_clear_header_does_not_link_databases_under_one_key(make_db):
    roots = []
    for scheme in ("sealed", "sealed", "lwe"):
        with make_db(dim=4, scheme=scheme) as db:
            pass
        roots.append(read_folder(db.location)[b"root"])
    for start in range(8, 88, 8):
        assert len({root[start : start + 8] for root in roots}) == 3


@pytest.mark.parametrize("scheme", ["lwe", "aspe"])
def test_what_a_trapdoor_opens_holds_no_id_metadata_vector_image_or_other_key(make_db, key, scheme):
    plants = Plants()
    with make_db(extractor=Fitted(), scheme=scheme, leaf_size=10) as db, encdb.Host(db.location) as host:
        plants.insert(db)
        trapdoor = db.trapdoor(plants.vectors[0])
        seen = [trapdoor.to_bytes(), host.search(trapdoor, COUNT).to_bytes()]
    index_key = unpack(seen[0].removeprefix(b"encdb trapdoor 1"))[2]
    reader = Reader(db.location, key.to_bytes())
    size = int.from_bytes(reader.root[88:92], "little")
    envelopes = unpack(seen[1].removeprefix(b"encdb reply 1"))[0]
    opened = Counter()
    for message in (reader.root[92 : 92 + size], reader.root[92 + size : -64], *reader.blocks.values(), *envelopes):
        for kind in (*INDEX_KINDS, *RECORD_KINDS, "image"):
            with suppress(InvalidTag):
                seen.append(reader.unseal(kind, message, index_key))
                opened[kind] += 1
    assert {"shared", "envelopes", "ciphertexts", "host_leaves"} <= set(opened) <= set(INDEX_KINDS)
    seen = b"".join(seen)
    assert plants.found_in(seen) == []
    points = [point[:3].astype(np.float32).tobytes() for point in reader.points(plants.vectors[:20])]
    centroids = [entry[12:24] for entry in reader.table("tree").values()]
    secrets = [key.to_bytes(), *(reader.keys[name] for name in ("records", "images", "signing"))]
    secrets += [reader.arrays("secrets")["rotations"].tobytes()[:16], reader.arrays("space")["centre"].tobytes()[:16]]
    assert [each for each in (b"planted", b"swatch", *points, *centroids, *secrets) if each in seen] == []


def test_each_image_has_a_key_of_its_own(make_db, key):
    db = make_db(dim=1)
    db.insert([1, 2], [[1], [1]], [b"same", b"same"])
    keys = db.image_keys([1, 2])
    with encdb.open(db.location, db.grant("search")) as user:
        assert user.get(1).image(keys[1]) == b"same"
        with pytest.raises(encdb.WrongKeyError):
            user.get(2).image(keys[1])
        with pytest.raises(encdb.AccessError):
            user.get(1).image()


def test_deleted_and_replaced_bytes_do_not_survive_compaction(make_db, key, scheme):
    """Neither as old blocks in the file, nor inside live ones."""
    plants, db = Plants(), make_db(dim=24, scheme=scheme, leaf_size=10)
    store, ever = LocalStore(db.location), set()

    def remember():
        ever.update(block[24:56] for block in (store.root()[92:], *store.read(list(store.sizes()))))

    plants.insert(db)
    remember()
    db.delete([plants.ids[0], plants.ids[-1]])
    remember()
    db.upsert(plants.ids[70:71], np.ones((1, 24)))
    db.update_metadata(plants.ids[140:141], [None])
    remember()
    before = (Path(db.location) / "data.mdb").read_bytes()
    db.compact()
    db.close()
    store.close()

    reader, files = Reader(db.location, key.to_bytes()), files_of(db.location)
    dropped = ever - {block[24:56] for block in reader.blocks.values()}
    assert any(each in before for each in dropped), "the search would miss a leak"
    assert not any(each in files for each in dropped)
    plain = reader.read_everything()
    assert plants.found_in(plain, [0]) == []
    assert plants.found_in(plain, [70]) == [plants.ids[70].encode()]
    assert b"planted-value-0140" not in plain
    assert b"planted-value-0141" in plain


def test_after_rotation_no_old_key_opens_anything(make_db, key, scheme):
    db, new_key = make_db(extractor=Fitted(), scheme=scheme), encdb.Key.generate()
    Plants().insert(db)
    db.close()
    old = Reader(db.location, key.to_bytes())
    with encdb.open(db.location, key) as db:
        db.rotate(new_key)
    new, files = Reader(db.location, new_key.to_bytes()), files_of(db.location)
    assert not any(block[24:56] in files for block in old.blocks.values())
    assert new.id != old.id
    assert not set(new.keys.values()) & set(old.keys.values())
    if scheme != "sealed":
        assert not np.allclose(old.arrays("secrets")["rotations"], new.arrays("secrets")["rotations"], atol=0.1)


def test_a_sealed_trapdoor_cannot_leave_the_process(make_db):
    db = make_db(dim=2)
    with encdb.Host(db.location) as host:
        for trapdoor, ask in ((db.trapdoor([1, 2]), host.search), (db.trapdoors([[1, 2]]), host.search_many)):
            for leave in (type(trapdoor).to_bytes, pickle.dumps, copy.deepcopy, ask):
                with pytest.raises(encdb.TrapdoorError, match="scheme='lwe' or 'aspe'"):
                    leave(trapdoor)


def test_nothing_that_holds_a_key_is_pickled_or_printed(make_db, key):
    db = make_db(dim=2, scheme="lwe")
    db.insert([1], [[1, 2]])
    trapdoor = db.trapdoor([1, 2])
    for holder in (key, db.grant("read"), db, db.get(1), db.search(trapdoor), db.search_many([[1, 2]])):
        with pytest.raises(TypeError):
            pickle.dumps(holder)
    for holder, shown in ((key, "<Key>"), (trapdoor, "<Trapdoor>"), (trapdoor.for_host()[0], "<Ticket>")):
        assert repr(holder) == str(holder) == f"{holder}" == shown


def test_the_key_holder_ranks_for_itself(make_db, scheme, monkeypatch):
    db = make_db(dim=2, scheme=scheme)
    db.insert([1], [[1, 2]])
    monkeypatch.delattr("encdb.trapdoor.Queries.for_host")
    assert db.search([1, 2]).ids == db.search_many([[1, 2]]).ids[0] == [1]


def test_nothing_goes_to_temporary_files_logs_or_the_terminal(make_db, scheme, tmp_path, monkeypatch, caplog, capfd):
    watched = tmp_path / "temporary"
    watched.mkdir()
    os.utime(watched, (0, 0))  # a file that comes and goes changes this too
    monkeypatch.setattr(tempfile, "tempdir", str(watched))
    monkeypatch.setenv("TMPDIR", str(watched))
    caplog.set_level(logging.DEBUG, "encdb")
    db, new_key = make_db(extractor=Swatch(), scheme=scheme), encdb.Key.generate()
    db.insert(["a", "b"], images=[photo(0), photo(1)])
    db.search(photo(0))[0].image()
    db.delete(["b"])
    db.compact()
    db.backup(tmp_path / "backup")
    new_key.save(tmp_path / "key")
    db.rotate(new_key)
    assert (watched.stat().st_mtime, capfd.readouterr()) == (0, ("", ""))
    assert [record for record in caplog.records if record.name.startswith("encdb")] == []
