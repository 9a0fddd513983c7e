"""Client and host together, through a real database."""

import subprocess
import sys

import numpy as np
import pytest

import encdb
from encdb.extractors import scrambled

CHANCE = 0.25
THIN_CLIENT = """
import sys
for name in ("torch", "torchvision", "timm", "safetensors", "huggingface_hub", "cv2"):
    sys.modules[name] = None
import encdb, numpy as np
from encdb.extractors import scrambled
folder, model, photo = sys.argv[1:]
key = encdb.Key.from_bytes(bytes(range(32)))
encdb.create(folder + "/db", key, extractor=scrambled.from_model(model, key)).close()
with encdb.open(folder + "/db", key) as db:
    np.save(folder + "/scrambled.npy", db.scramble(photo, 7))
    try:
        db.extractor.features([open(photo, "rb").read()])
    except encdb.MissingExtraError as error:
        print(error)
"""


@pytest.fixture
def db(make_db, model, key):
    return make_db(extractor=scrambled.from_model(model, key))


def test_retrieval_of_unseen_photos_beats_chance_by_far(db, model, unseen_photos):
    queries, stored = unseen_photos[::3], [photo for row, photo in enumerate(unseen_photos) if row % 3]
    ids = list(range(len(stored)))
    with encdb.Host(db.location, model=model) as host:
        version = db.version
        vectors = host.extract([db.scramble(photo, id) for id, photo in enumerate(stored)])
        assert (db.version, len(db)) == (version, 0)
        db.insert(ids, vectors, images=stored)
        found = [db.search(host.extract(db.scramble(query)), k=4).ids for query in queries]
    right = [stored[id].parent == query.parent for query, ids in zip(queries, found, strict=True) for id in ids]
    assert np.mean(right) > CHANCE + 0.35
    assert db.get(3).image() == stored[3].read_bytes()


def test_a_connected_host_sees_only_scrambled_photos_and_needs_no_retraining(db, model, unseen_photos):
    sent, host = [], scrambled.HostModel.load(model)

    class Watcher:
        def extract(self, images):
            sent.extend(images)
            return host.extract(images)

    db.extractor.connect(Watcher())
    db.insert(["a", "b"], images=[unseen_photos[0], unseen_photos[-1]])
    assert db.search(unseen_photos[-1], k=1).ids == ["b"]
    db.delete(["b"])
    db.insert(["c"], images=[unseen_photos[-2]])
    assert db.search(unseen_photos[-1], k=1).ids == ["c"]
    plain = db.extractor.square(encdb.extractors.decode(unseen_photos[-1].read_bytes()))
    assert len(sent) == 6 and max(np.mean(image == plain) for image in sent) < 0.05


def test_the_model_survives_rotation(db, model, unseen_photos):
    before, new_key = db.scramble(unseen_photos[0], 1), encdb.Key.generate()
    db.insert([1, 2], images=[unseen_photos[0], unseen_photos[-1]])
    db.rotate(new_key)
    db.close()
    with encdb.open(db.location, new_key, weights=model) as reopened:
        assert np.array_equal(reopened.scramble(unseen_photos[0], 1), before)
        hits = reopened.search(unseen_photos[0], k=1)
        assert hits.ids == [1] and hits.distances[0] < 1e-4


def test_the_client_needs_no_torch(model, key, unseen_photos, tmp_path):
    command = [sys.executable, "-c", THIN_CLIENT, tmp_path, model, unseen_photos[0]]
    assert "[vision]" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    expected = scrambled.from_model(model, key).scramble(unseen_photos[0], 7)
    assert np.array_equal(np.load(tmp_path / "scrambled.npy"), expected)


@pytest.mark.parametrize("scheme", ["lwe", "aspe"])
def test_schemes_that_a_host_could_solve_are_refused(db, make_db, preset, scheme):
    with pytest.raises(ValueError, match="sealed"):
        make_db(preset=preset, scheme=scheme)
    with pytest.raises(ValueError, match="sealed"):
        db.rotate(encdb.Key.generate(), scheme=scheme)


def test_opening_with_another_model_is_refused(db, key, other_model):
    with pytest.raises(encdb.ExtractorError, match="another model"):
        encdb.open(db.location, key, weights=other_model)
    with encdb.Host(db.location, model=other_model) as host, pytest.raises(encdb.ExtractorError, match="another model"):
        db.extractor.connect(host)


def test_a_missing_model_file_names_the_choices(make_db, model, key, tmp_path, unseen_photos):
    (tmp_path / "copy").write_bytes(model.read_bytes())
    db = make_db(extractor=scrambled.from_model(tmp_path / "copy", key))
    (tmp_path / "copy").unlink()
    with encdb.open(db.location, key) as reopened, pytest.raises(encdb.ExtractorError, match="connect"):
        reopened.insert([1], images=unseen_photos[:1])


def test_a_preset_alone_trains_through_fit(make_db, key, few_photos, tmp_path):
    db, photos = make_db(preset="vit-eir"), sorted(few_photos.glob("*/*"))
    with pytest.raises(encdb.ExtractorError, match="not trained"):
        db.scramble(photos[0])
    with pytest.raises(ValueError, match="label"):
        db.fit(photos)
    db.fit(photos, [photo.parent.name for photo in photos])
    with encdb.open(db.location, key) as reopened:
        reopened.insert(range(len(photos)), images=photos)
        reopened.extractor.save_model(tmp_path / "m")
    vector = scrambled.HostModel.load(tmp_path / "m").extract(db.scramble(photos[5]))
    assert db.search(vector, k=1).ids == [5]
