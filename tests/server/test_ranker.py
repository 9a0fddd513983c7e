import numpy as np
import pytest

import encdb
from encdb.client import IMAGES_PER_REQUEST
from encdb.server.ranker import MAX_HITS, Ranker
from encdb.storage import wire


def test_a_server_extracts_what_the_model_does_locally(fresh, key, tmp_path):
    pytest.importorskip("torch")
    from encdb.extractors import scrambled
    from tests.extractors.scrambled.conftest import TINY, fill

    folder, model = fill(tmp_path / "photos", 5, 0), tmp_path / "model.safetensors"
    scrambled.train(folder, model, key, preset="vit-eir", device="cpu", **TINY["vit-eir"] | {"epochs": 1})
    photos = sorted(folder.glob("*/*"))
    assert len(photos) > IMAGES_PER_REQUEST
    served = fresh("http", "--model", str(model))
    db, host = (
        served.create(key, extractor=scrambled.from_model(model, key)),
        served.host(token=served.server.read_token),
    )
    images = [db.scramble(photo) for photo in photos]
    expected = scrambled.HostModel.load(model).extract(images)
    np.testing.assert_allclose(host.extract(images), expected, atol=1e-4)
    np.testing.assert_allclose(host.extract(images[0]), expected[0], atol=1e-4)
    assert host.extract([]).shape == (0, db.dim)
    for wrong in (np.zeros((5, 7, 3), np.uint8), images[0].astype(float)):
        with pytest.raises(ValueError):
            host.extract(wrong)


@pytest.mark.parametrize("sides", [[2, 2], [2, 1, 1], [-2, -1], [0, 0], [2**30, 2**30]])
def test_shapes_must_match_the_pixels(tmp_path, sides):
    with pytest.raises(wire.WireError):
        Ranker(tmp_path, model=None).extract(wire.Images(wire.pack_numbers(sides), bytes(6)))


def test_limits_on_a_search(fresh, key):
    served = fresh("http")
    db, rows = served.create(key, dim=3, scheme="aspe"), np.eye(3)
    db.insert(range(3), rows)
    host = served.host()
    with pytest.raises(ValueError, match="smaller batches"):
        host.search_many(db.trapdoors(rows), k=MAX_HITS // 3 + 1)
    trapdoor = db.trapdoor(rows[1])
    assert db.decrypt(host.search(trapdoor, k=np.int64(1), probes=10**6), trapdoor).ids == [1]
    with pytest.raises(encdb.AccessError):
        served.host(token="x" * 32).search(trapdoor)
