import pickle
import shutil

import numpy as np
import pytest

import encdb
from encdb import ExtractorError
from encdb.extractors import build, read_image, restore
from tests.photos import photo

VIT = "timm:test_vit.r160_in1k"


def test_dinov2_equals_timms_own_pipeline(monkeypatch):
    import timm
    import torch
    from skimage.data import astronaut
    from torchvision.transforms.functional import to_pil_image

    monkeypatch.setenv("ENCDB_PRECISION", "float32")
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    config = {**timm.data.resolve_model_data_config(model), "input_size": (3, 224, 224), "crop_pct": 1.0}
    image = to_pil_image(astronaut())
    with torch.inference_mode():
        expected = model(timm.data.create_transform(**config)(image)[None])[0].numpy()
    found = build("dinov2").features([read_image(image)]).vectors[0]
    assert found == pytest.approx(expected / np.linalg.norm(expected), abs=1e-3)


@pytest.mark.parametrize("spec", [VIT, "timm:test_resnet.r160_in1k"])
def test_bfloat16_agrees_with_float32(spec, weights, monkeypatch):
    found = []
    for precision in ("float32", "bfloat16"):
        monkeypatch.setenv("ENCDB_PRECISION", precision)
        found.append(build(spec, weights=weights).features([photo(0)]).vectors[0])
    assert not np.array_equal(*found)
    assert np.dot(*found) > 0.995


@pytest.mark.parametrize("spec", [VIT, f"{VIT},pca=8"])
def test_opening_with_other_weights_raises(spec, tmp_path, key, weights, make_weights):
    encdb.create(tmp_path / "db", key, extractor=build(spec, weights=weights)).close()
    encdb.open(tmp_path / "db", key, weights=shutil.copytree(weights, tmp_path / "moved")).close()
    with pytest.raises(ExtractorError, match="other weights"):
        encdb.open(tmp_path / "db", key, weights=make_weights(1))


def test_weights_changed_in_place_are_noticed_on_first_use_also_by_a_worker(make_weights):
    folder = make_weights(0)
    extractor = build(VIT, weights=folder)
    state, sent = extractor.dump(), pickle.dumps(extractor)
    shutil.copytree(make_weights(1), folder, dirs_exist_ok=True)
    for later in (restore(state), pickle.loads(sent)):
        with pytest.raises(ExtractorError, match="other weights"):
            later.features([photo(0)])


def test_other_preprocessing_raises(weights):
    with pytest.raises(ExtractorError):
        build(VIT, size=96, weights=weights).load(build(VIT, size=64, weights=weights).dump())


def test_a_bad_model_folder_or_setting_is_named(tmp_path, weights, monkeypatch):
    for spec, folder, cause in [
        ("timm:no_such_net", None, "no_such_net"),
        (VIT, tmp_path, "no weights"),
        (VIT, weights / "test_resnet.r160_in1k", "cannot load"),
    ]:
        with pytest.raises(ExtractorError, match=cause):
            build(spec, weights=folder).features([photo(0)])
    for variable in ("ENCDB_PRECISION", "ENCDB_DEVICE"):
        monkeypatch.setenv(variable, variable.lower())
        with pytest.raises(ExtractorError, match=variable.lower()):
            build(VIT, weights=weights).features([photo(0)])
