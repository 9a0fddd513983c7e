from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import encdb
from encdb.extractors.reduced import Reduced
from tests.photos import picture, saved

VECTORS = np.random.default_rng(0).integers(1, 200, (20, 5)).astype(np.float32)


def vecs(rows, dtype):
    return b"".join(np.int32(len(row)).tobytes() + np.asarray(row, dtype).tobytes() for row in rows)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"extractor": "dinov2", "dim": 384, "metric": "cosine", "scheme": "sealed"}),
        ("--dim 7 --metric L2 --scheme lwe --epsilon 4", {"dim": 7, "metric": "l2", "scheme": "lwe", "epsilon": 4}),
        ("--preset ppcbir", {"extractor": "vlad-sift", "scheme": "aspe"}),
    ],
)
def test_init(cli, options, expected):
    cli("init", "db", *options.split())
    assert cli.json("info", "db").items() >= expected.items()


def test_add_keeps_sound_photos_lists_damaged_ones_and_can_run_again(cli, photos):
    Path("photos/broken.jpg").write_bytes(Path("photos/2023/0.jpg").read_bytes()[:900])
    Path("photos/Thumbs.db").write_bytes(b"x")
    first = cli("add", "db", "photos", code=1)
    assert first.stdout == "Added 6 photos; 1 damaged; 1 other file passed over.\n"
    assert first.stderr.count("\n") == 1 and "broken.jpg: cannot be decoded" in first.stderr
    Path("photos/broken.jpg").unlink()
    again = cli("add", "db", "photos")
    assert again.stdout.startswith("Added 0 photos; 6 unchanged") and again.stderr == ""


def test_add_stores_size_date_and_camera(cli, photos):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = "FUJIFILM", "X100V"
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:06 07:08:09"
    size = Path("shot.jpg").write_bytes(saved(picture(9), exif=exif))
    cli("add", "db", "shot.jpg", "photos")
    expected = {"size": size, "width": 160, "height": 120, "taken": "2024-05-06T07:08:09", "camera": "FUJIFILM X100V"}
    assert cli.json("get", "db", "shot.jpg")[0]["metadata"].items() >= expected.items()
    assert cli("list", "db", "--where", "taken>=2024", "--count").stdout == "1\n"


def test_add_fits_with_labels(cli, photos, monkeypatch):
    seen, learn = [], Reduced.learn
    monkeypatch.setattr(Reduced, "learn", lambda self, *given: seen.append(given[1].tolist()) or learn(self, *given))
    cli("init", "small", "--extractor", "swatch,pca=4")
    assert "'kind'" in cli.error("add", "small", "photos", "--label", "kind")
    cli("add", "small", "photos", "--label", "folder")
    assert seen == [[0, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize("name", ["f.fvecs", "i.ivecs", "b.BVECS", "f4.npy", "f2.npy", "u1.npy", ">f8.npy"])
def test_vector_files(cli, key, name):
    stem, ending = name.split(".")
    if ending == "npy":
        np.save(name, np.asfortranarray(VECTORS.astype(stem)))
    else:
        Path(name).write_bytes(vecs(VECTORS, {"f": "<f4", "i": "<i4", "b": "u1"}[stem]))
    cli("init", "db", "--dim", 5, "--metric", "l2")
    cli("add", "db", name)
    assert [each["id"] for each in cli.json("search", "db", name, "-k", 1)] == list(range(20))
    assert "ids 20 to 59" in cli("add", "db", name, name).stdout
    with encdb.open("db", key) as db:
        assert np.array_equal([each.vector for each in db.get_many(range(60))], np.tile(VECTORS, (3, 1)))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.npy", np.ones((3, 4)), "row 0 has 4 values"),
        ("x.npy", np.array([[1] * 5, [np.nan] * 5]), "row 1 holds NaN"),
        ("x.npy", np.array([{}], object), "not a whole .npy file of numbers"),
        ("x.npy", np.array([list("hello")]), "real numbers"),
        ("x.npy", np.ones((0, 5)), "no vectors"),
        ("x.npy", b"", "not a whole .npy"),
        ("x.npy", b"1,2,3,4,5\n6,7,8,9,0", "not a whole .npy"),
        ("x.fvecs", b"", "no vectors"),
        ("x.fvecs", vecs(VECTORS, "<f4")[:-3], "cut short"),
        ("x.fvecs", vecs([[1] * 5, [1] * 4, [1] * 6], "<f4"), "row 1 has 4 values"),
        ("x.fvecs", b"\xff" * 40, "no .fvecs file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_vector_file_is_named_and_nothing_is_added(cli, name, content, cause):
    np.save("good.npy", VECTORS)
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    cli("init", "db", "--dim", 5)
    message = cli.error("add", "db", "good.npy", name)
    assert f"{name}: " in message and cause in message
    assert cli.json("info", "db")["records"] == 0


def test_an_export_can_be_added_to_another_database(cli, key):
    with encdb.create("db", key, dim=5) as db:
        db.insert([str(row) for row in range(20)], VECTORS, metadata=[{"Row": [row]} for row in range(20)])
    cli("export", "db", "out")
    cli("init", "again", "--dim", 5)
    adding = "add", "again", "out/vectors.npy", "--metadata", "out/records.jsonl"
    cli(*adding)
    assert cli.json("get", "again", 3, 17) == cli.json("get", "db", 3, 17)
    cli.error(*adding)
    assert cli.json(*adding, "--replace") == {"added": 0, "updated": 20}
    assert "ids are text" in cli.error(*adding[:3])
