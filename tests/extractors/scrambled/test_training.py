import os

import numpy as np
import pytest

import encdb
from encdb.extractors import restore, scrambled
from encdb.extractors.scrambled.labels import labelled_photos


def stop_at(epoch):
    def progress(at):
        if at.epoch == epoch:
            raise KeyboardInterrupt

    return progress


def test_a_resumed_run_ends_as_an_unbroken_one(few_photos, tmp_path, train_tiny, preset):
    model, checkpoint, copy = tmp_path / "m", tmp_path / "m.checkpoint", tmp_path / "copy.checkpoint"
    settings, seen = {"epochs": 4, "batch_size": 4}, []

    def keep_the_first_checkpoint(at):
        if at.step == 3:
            copy.write_bytes(checkpoint.read_bytes())

    train_tiny(few_photos, model, preset, progress=keep_the_first_checkpoint, **settings)
    train_tiny(few_photos, tmp_path / "copy", preset, progress=seen.append, **settings)
    assert [(at.epoch, at.step, at.steps) for at in seen[:2]] == [(2, 3, 8), (2, 4, 8)] and seen[-1].step == 8
    assert (tmp_path / "copy").read_bytes() == model.read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["copy", "m", "photos"]


def test_a_checkpoint_serves_only_its_own_run(few_photos, tmp_path, train_tiny):
    with pytest.raises(KeyboardInterrupt):
        train_tiny(few_photos, tmp_path / "m", progress=stop_at(2))
    assert not (tmp_path / "m").exists()
    for change in ({"epochs": 3}, {"key": encdb.Key.generate()}, {"grid": 2}):
        with pytest.raises(ValueError, match="other photos, settings or key"):
            train_tiny(few_photos, tmp_path / "m", **change)
    (tmp_path / "m.checkpoint").write_bytes(b"junk")
    with pytest.raises(ValueError, match="damaged"):
        train_tiny(few_photos, tmp_path / "m")


def test_no_file_holds_the_secret(few_photos, tmp_path, train_tiny, key):
    with pytest.raises(KeyboardInterrupt):
        train_tiny(few_photos, tmp_path / "m", "hybrid-densenet", epochs=2, progress=stop_at(2))
    written = (tmp_path / "m.checkpoint").read_bytes()
    extractor = train_tiny(few_photos, tmp_path / "m", "hybrid-densenet", epochs=2)
    written += (tmp_path / "m").read_bytes()
    assert extractor.secret in extractor.dump()
    for secret in (extractor.secret, key.to_bytes()):
        assert secret not in written and secret.hex().encode() not in written


@pytest.mark.parametrize("grid", [2, 32])
def test_4_to_1024_blocks_give_a_vector_that_ignores_their_order(few_photos, tmp_path, train_tiny, grid):
    client = train_tiny(few_photos, tmp_path / "m", grid=grid, size=67, epochs=1)
    photo = few_photos / "class3" / "0.png"
    images = [client.scramble(photo, 1), client.scramble(photo, 2), client.scramble(few_photos / "class0" / "0.png")]
    first, second, other = scrambled.HostModel.load(tmp_path / "m").extract(images)
    assert not np.array_equal(images[0], images[1])
    assert np.abs(first - second).max() < 1e-5 < np.abs(first - other).max()


@pytest.mark.parametrize(
    ("preset", "backbone", "tensor"),
    [
        ("vit-eir", "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "blocks.3.attn.qkv.weight"),
        ("hybrid-densenet", "densenet121.ra_in1k", "features.denseblock2.denselayer1.conv1.weight"),
    ],
    ids=["vit", "densenet"],
    scope="function",
)
def test_a_timm_backbone_starts_from_its_weights(few_photos, tmp_path, train_tiny, preset, backbone, tensor):
    import timm
    from safetensors.torch import save_file

    weights = timm.create_model(backbone).state_dict()
    save_file(weights, tmp_path / "model.safetensors")
    client = train_tiny(few_photos, tmp_path / "m", preset, backbone=backbone, pretrained=tmp_path, epochs=1, seed=7)
    host = scrambled.HostModel.load(tmp_path / "m", "cpu")
    assert 0 < (host.network.state_dict()[tensor] - weights[tensor]).abs().max() < 1e-3
    client.connect(host)


def test_inverted_residuals_make_the_network_smaller(few_photos, tmp_path, train_tiny):
    sizes = []
    for inverted in (True, False):
        train_tiny(few_photos, tmp_path / str(inverted), "hybrid-densenet", inverted=inverted, raw=True, epochs=1)
        sizes.append(sum(p.numel() for p in scrambled.HostModel.load(tmp_path / str(inverted)).network.parameters()))
    assert sizes[0] < sizes[1]


def test_one_class_an_empty_folder_and_loose_photos_are_named(few_photos, tmp_path, train_tiny):
    (tmp_path / "empty").mkdir()
    (tmp_path / "one").mkdir()
    (few_photos / "class0").rename(tmp_path / "one" / "class0")
    for folder, cause in [
        ("one", "at least two classes"),
        ("empty", "no photos"),
        ("missing", "not a folder"),
        ("photos/class1", "have no class"),
    ]:
        with pytest.raises(ValueError, match=cause):
            train_tiny(tmp_path / folder, tmp_path / "m")
    assert not list(tmp_path.glob("m*"))


def test_unreadable_photos_are_all_counted_and_named(few_photos, tmp_path, train_tiny):
    (few_photos / "class0" / "notes.txt").write_text("not a photo, and not meant as one")
    (few_photos / "class1" / "empty.JPG").touch()
    (few_photos / "class2" / "cut.png").write_bytes((few_photos / "class2" / "0.png").read_bytes()[:200])
    with pytest.raises(encdb.ImageError, match=r"2 of 10 photos.*empty\.JPG.*cut\.png"):
        train_tiny(few_photos, tmp_path / "m")
    assert os.listdir(tmp_path) == ["photos"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"grid": 33}, ValueError),
        ({"grid": 32}, ValueError),
        ({"epochs": 0}, ValueError),
        ({"steps": "bit"}, ValueError),
        ({"backbone": "resnet18"}, encdb.ExtractorError),
        ({"backbone": "nothing"}, encdb.ExtractorError),
    ],
)
def test_bad_settings_are_refused(few_photos, tmp_path, train_tiny, options, error):
    with pytest.raises(error):
        train_tiny(few_photos, tmp_path / "m", **options)


def test_a_model_is_never_overwritten(few_photos, tmp_path, train_tiny, key):
    (tmp_path / "m").write_text("precious")
    with pytest.raises(FileExistsError):
        train_tiny(few_photos, tmp_path / "m")
    assert (tmp_path / "m").read_text() == "precious"
    with pytest.raises(ValueError, match="writable folder"):
        train_tiny(few_photos, tmp_path / "missing" / "m")
    with pytest.raises(ValueError, match="presets"):
        scrambled.train(few_photos, tmp_path / "n", key, preset="dinov2")


@pytest.mark.parametrize(
    "text",
    [
        "class0/0.png,cat\nclass1/1.png,dog\n",
        "\ufeffMy photos\r\n\r\nFile;Class\r\nclass0\\0.PNG; Cat\r\n;\r\n./class1/1.png;dog;note\r\n",
        'class1/1.png\t"dog"\n{folder}/class0/0.png\tcat\nclass1/1.png\tDOG',
    ],
)
def test_label_files_as_people_save_them(few_photos, tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.format(folder=few_photos).encode())
    expected = [few_photos / "class0" / "0.png", few_photos / "class1" / "1.png"], ["cat", "dog"]
    assert labelled_photos(few_photos, tmp_path / "labels.csv") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"gone.png,cat\nclass0/0.png,cat", "row 1: there is no photo"),
        (b"class0/0.png,cat\nclass0/1.png,", "row 2.*no class"),
        (b"class0/0.png,cat\nclass0/0.png,dog", "two classes"),
        (b"file,class\n", "names no photo"),
        ("class0/0.png,cat".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_label_files_name_the_cause(few_photos, tmp_path, text, cause):
    (tmp_path / "labels.csv").write_bytes(text)
    with pytest.raises(ValueError, match=cause):
        labelled_photos(few_photos, tmp_path / "labels.csv")


def test_another_key_or_model_is_refused(model, other_model, key):
    with pytest.raises(encdb.WrongKeyError):
        scrambled.from_model(model, encdb.Key.generate())
    client = scrambled.from_model(model, key)
    with pytest.raises(encdb.ExtractorError, match="another model"):
        restore(client.dump(), weights=other_model)
    with pytest.raises(encdb.ExtractorError, match="another model"):
        client.connect(scrambled.HostModel.load(other_model))


def test_a_client_refuses_a_model_file_whose_options_were_altered(model, key, tmp_path):
    (tmp_path / "m").write_bytes(model.read_bytes().replace(b'size\\": 32', b'size\\": 64'))
    with pytest.raises(encdb.WrongKeyError, match="altered"):
        scrambled.from_model(tmp_path / "m", key)


def test_damaged_and_foreign_model_files_are_refused(model, tmp_path):
    whole = model.read_bytes()
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    foreign = (2).to_bytes(8, "little") + b"{}"
    for data in (b"", b"\xff" * 64, foreign, whole[:-100], flipped, whole.replace(b'size\\": 32', b'size\\": 64')):
        (tmp_path / "m").write_bytes(data)
        with pytest.raises(encdb.ExtractorError):
            scrambled.HostModel.load(tmp_path / "m")
    (tmp_path / "m").write_bytes(whole.replace(b'format\\": 1', b'format\\": 2'))
    with pytest.raises(encdb.FormatVersionError):
        scrambled.HostModel.load(tmp_path / "m")


def test_the_host_takes_one_image_or_a_list_and_refuses_other_arrays(model):
    host, pixels = scrambled.HostModel.load(model), np.zeros((32, 32, 3), np.uint8)
    assert [host.extract(each).shape for each in (pixels, [pixels] * 33, [])] == [(16,), (33, 16), (0, 16)]
    with pytest.raises(ValueError, match="image 1 is 32 x 31"):
        host.extract([pixels, pixels[1:]])
    with pytest.raises(TypeError):
        host.extract(pixels.astype(float))
