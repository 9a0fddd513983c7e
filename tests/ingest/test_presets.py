import pytest

import encdb
from encdb.extractors import build
from encdb.ingest import add
from tests.photos import photo


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(("preset", "scheme", "count"), [("ppcbir", "aspe", 30), ("ppircf", "lwe", 4)])
def test_a_preset_goes_from_a_folder_to_a_keyless_host(make_db, tmp_path, preset, scheme, count, published):
    (tmp_path / "photos").mkdir()
    for seed in range(count):
        (tmp_path / f"photos/{seed}.jpg").write_bytes(photo(seed))
    db = make_db(preset=preset, published=published)
    add(db, tmp_path / "photos", relative_to=tmp_path / "photos")
    trapdoor = db.trapdoor(photo(2))
    with encdb.Host(db.location) as host:
        hits = db.decrypt(host.search(encdb.Trapdoor.from_bytes(trapdoor.to_bytes()), k=3), trapdoor)
    assert (db.scheme, hits[0].image()) == (scheme, photo(2))
    assert len(trapdoor.to_bytes()) < 2000


def test_fitted_state_is_sealed_and_survives_reopening(make_db, key, tmp_path):
    photos = [photo(seed) for seed in range(8)]
    with make_db("db", extractor="vlad-orb,words=4") as db:
        db.fit(photos)
        db.insert(range(8), images=photos)
        words = db.extractor.state["words"].tobytes()
    assert not any(words[:64] in file.read_bytes() for file in (tmp_path / "db").iterdir())
    with encdb.open(tmp_path / "db", key) as db:
        assert db.search(photos[5], k=1).distances[0] == pytest.approx(0, abs=1e-6)


def test_an_interrupted_reindex_changes_nothing_and_can_be_run_again(make_db, monkeypatch):
    photos = [photo(seed) for seed in range(20)]
    db = make_db(extractor="vlad-orb,words=2", scheme="lwe")
    db.fit(photos)
    db.insert(range(20), images=photos)
    other = build("vlad-sift,words=4,pca=16,bits=32")
    other.fit(photos)

    def interrupt_the_last_batch(prepared, encode=other.encode):
        if len(prepared) < other.batch_size:
            raise KeyboardInterrupt
        return encode(prepared)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(other, "encode", interrupt_the_last_batch)
        db.reindex(other)
    assert (db.extractor.name, db.dim, db.search(photos[7], k=1).ids) == ("vlad-orb", 256, [7])
    db.reindex(other)
    assert (db.extractor.name, db.dim, db.search(photos[7], k=1).ids) == ("vlad-sift", 16, [7])
