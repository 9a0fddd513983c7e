from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import msgpack
import numpy as np
import pytest
from PIL import Image

from encdb import ExtractorError, FormatVersionError, ImageError
from encdb.extractors import build, pipeline, read_image, restore
from encdb.machine import cores
from tests.photos import Swatch, photo

PHOTOS = [photo(seed) for seed in range(40)]
SPECS = [
    "vlad-sift,words=2",
    "vlad-orb,words=64",
    "vlad-orb,words=4,pca=16,bits=32",
    "timm:test_resnet.r160_in1k",
    "timm:test_vit.r160_in1k,size=64,bits=256",
    "fused,vit=test_vit.r160_in1k,cnn=test_resnet.r160_in1k,size=96,pca=24",
]


@pytest.fixture(scope="module", params=SPECS)
def extractor(request, weights):
    made = build(request.param, weights=None if request.param.startswith("vlad") else weights)
    made.fit(PHOTOS[:12])
    return made


def test_features_have_the_stated_shapes_and_unit_length(extractor):
    found = extractor.features(PHOTOS[:3], thumbnails=True)
    assert (found.vectors.shape, found.vectors.dtype) == ((3, extractor.dim), np.float32)
    assert np.linalg.norm(found.vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert found.codes.shape == (3, extractor.bits) if extractor.bits else found.codes is None
    assert len(found.thumbnails) == 3
    assert extractor.features([]).vectors.shape == (0, extractor.dim)


def test_a_batch_equals_single_images(extractor):
    singles = np.concatenate([extractor.features([data]).vectors for data in PHOTOS[:18]])
    assert np.sum(singles * extractor.features(PHOTOS[:18]).vectors, axis=1).min() > 0.99


def test_a_restored_extractor_gives_the_same_features(extractor):
    before, after = extractor.features(PHOTOS[20:23]), restore(extractor.dump()).features(PHOTOS[20:23])
    assert np.array_equal(before.vectors, after.vectors)
    assert np.array_equal(before.codes, after.codes)
    assert restore(extractor.dump()).dump() == extractor.dump()


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 2), (9, 9), (200, 200)])
def test_a_blank_or_tiny_image_gets_a_usable_vector(extractor, size):
    vectors = extractor.features([read_image(Image.new("RGB", size))]).vectors
    assert np.linalg.norm(vectors) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("threads", [0, 2])
def test_an_undecodable_image_is_named_by_row(threads):
    with ThreadPoolExecutor(2) as pool, pytest.raises(ImageError, match=r"^image 19: "):
        Swatch().features([*PHOTOS[:19], b"junk", *PHOTOS], executor=pool if threads else None)


def test_a_scan_keeps_order_past_damage_and_reads_little_ahead():
    taken = count()
    endless = (b"junk" if next(taken) % 5 == 3 else PHOTOS[0] for _ in count())
    rows = list(islice(Swatch().scan(endless), 10))
    assert [n for n, row in enumerate(rows) if isinstance(row, ImageError)] == [3, 8]
    assert next(taken) <= 3 * max(Swatch.batch_size, cores())


def test_large_files_shorten_the_read_ahead():
    taken = count()
    with ThreadPoolExecutor(1) as pool:
        next(pipeline.map_ahead(pool, str, taken, 1000, lambda _: pipeline.AHEAD_BYTES // 4))
    assert next(taken) == 4


def test_an_extractor_that_holds_a_key_stays_home():
    holder = Swatch()
    holder.holds_key = True
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="key"):
        holder.features(PHOTOS[:1], executor=pool)


def test_a_plugin_of_the_wrong_width_is_caught():
    wrong = Swatch()
    wrong.dim = 7
    with pytest.raises(ExtractorError, match="shape"):
        wrong.features(PHOTOS[:1])


def test_fitting_is_required_and_checked():
    extractor = build("vlad-sift,pca=8")
    with pytest.raises(ExtractorError, match="fit"):
        extractor.features(PHOTOS[:1])
    for images, labels in [([], None), (PHOTOS[:3], [0, 1]), ([Image.new("RGB", (64, 64))], None)]:
        with pytest.raises(ValueError):
            extractor.fit(images, labels)
    assert not extractor.fitted
    assert not restore(extractor.dump()).fitted


def test_saved_state_is_never_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    saved = msgpack.unpackb(build("vlad-orb").dump())
    with pytest.raises(ValueError, match="allow_pickle"):
        restore(msgpack.packb({**saved, "state": {"words": (tmp_path / "objects.npy").read_bytes()}}))
    with pytest.raises(FormatVersionError):
        restore(msgpack.packb({**saved, "format": 2}))


def test_state_goes_only_into_the_same_extractor():
    for other in ("vlad-sift", "vlad-orb,words=8", "vlad-orb,bits=64"):
        with pytest.raises(ExtractorError):
            build(other).load(build("vlad-orb").dump())
    with pytest.raises(ExtractorError):
        build("vlad-orb").load(build("vlad-orb,bits=64").dump())
