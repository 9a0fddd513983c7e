import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import encdb
from encdb.extractors import images
from encdb.extractors.reduced import Reduced
from encdb.ingest import Report, add, adding, file_id
from tests.photos import Swatch, photo, picture, saved


@pytest.fixture
def db(make_db):
    return make_db(extractor=Swatch())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "photos"


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def album(count):
    return {f"{seed:03}.jpg": photo(seed) for seed in range(count)}


def test_names_play_no_part_and_never_collide(db, folder):
    names = ["a/x.jpg", "b/x.jpg", "UPPER.JPG", "really-jpeg.png", "bare", "odd.txt", "été 写真.jpg", ".hidden.jpg"]
    files = {name: photo(seed) for seed, name in enumerate(names)}
    write(folder, files)
    assert add(db, folder) == Report(added=len(files))
    for name, data in files.items():
        assert db.search(data, k=1).ids == [file_id(folder / name)]
        assert db.get(file_id(folder / name)).image() == data


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8(db, folder):
    write(folder, {os.fsdecode(b"caf\xe9.jpg"): photo(0), os.fsdecode(b"caf\xe8.jpg"): photo(1)})
    assert add(db, folder, relative_to=folder).added == 2
    assert sorted(db) == ["caf\\xe8.jpg", "caf\\xe9.jpg"]


def test_what_is_no_photo_is_passed_over(db, folder):
    clutter = {
        "Thumbs.db": b"\xd0\xcf\x11\xe0",
        ".DS_Store": b"\0\0\0\1Bud1",
        "._000.jpg": b"\0\5\x16\7",
        "000.xmp": b"<x:xmpmeta/>",
        "000.jpg.json": b"{}",
        "000.THM": photo(0),
        "000.NEF": saved(picture(0), "TIFF"),
        "cars.txt": b"BMW and other makes of car",
        "clip.mov": b"\0\0\0\x14ftypqt  ",
    }
    write(folder, {**album(1), **clutter, ".thumbnails/1.jpg": photo(1), "@eaDir/2.jpg": photo(2)})
    os.mkfifo(folder / "pipe")
    assert add(db, folder) == Report(added=1, skipped=len(clutter) + 1)


def test_each_damaged_photo_is_listed_with_its_cause_and_the_rest_kept(db, folder):
    write(folder, {**album(3), "cut.jpg": photo(9)[:1500], "cut": photo(9)[:40], "empty.png": b"", "page.jpg": b"<p>"})
    (folder / "gone.jpg").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.jpg")
    with (folder / "huge.jpg").open("wb") as file:
        file.truncate(images.MAX_BYTES + 1)
    causes = {
        "cut": "cannot be decoded",
        "cut.jpg": "truncated",
        "empty.png": "empty",
        "gone.jpg": "No such file",
        "huge.jpg": "over the limit",
        "page.jpg": "known image format",
        "pipe.jpg": "not a regular file",
    }
    steps = []
    report = add(db, folder, progress=lambda *step: steps.append(step))
    assert (report.added, len(db)) == (3, 3)
    assert [damaged.path.name for damaged in report.damaged] == list(causes)
    assert all(causes[damaged.path.name] in damaged.cause for damaged in report.damaged), report.damaged
    assert steps == [("adding", done, 10) for done in range(11)]


def test_a_second_run_reads_and_writes_nothing_from_whatever_folder(db, folder, monkeypatch):
    write(folder, album(5))
    add(db, folder)
    version = db.version
    monkeypatch.chdir(folder)
    monkeypatch.setattr(adding, "read_image", pytest.fail)
    assert add(db, [".", "../photos/001.jpg", folder]) == Report(unchanged=5)
    assert db.version == version


def test_an_edit_is_stored_and_a_touch_is_not_extracted(db, folder):
    write(folder, album(3))
    add(db, folder, metadata=lambda path: {"album": "Lisbon"})
    write(folder, {"000.jpg": photo(7, (80, 60))})
    os.utime(folder / "001.jpg", (0, 0))
    assert add(db, folder) == Report(updated=1, unchanged=2)
    edited = db.search(photo(7), k=1)[0]
    assert (edited.id, edited.image()) == (file_id(folder / "000.jpg"), photo(7, (80, 60)))
    assert (edited.metadata["width"], edited.metadata["album"]) == (80, "Lisbon")
    assert db.get(file_id(folder / "001.jpg")).metadata["modified"].startswith("1970-01-01")


def test_a_photo_damaged_on_disk_keeps_its_stored_copy(db, folder):
    write(folder, album(1))
    add(db, folder)
    write(folder, {"000.jpg": b""})
    assert len(add(db, folder).damaged) == 1
    assert db.get(file_id(folder / "000.jpg")).image() == photo(0)


def test_metadata_and_thumbnails(db, folder):
    tags = Image.Exif()
    tags.update({ExifTags.Base.Make: "Canon", ExifTags.Base.Model: "Canon R5", ExifTags.Base.Orientation: 6})
    tags.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2024:05:06 07:08:09"
    data = saved(picture(0, (1600, 1200)), exif=tags)
    write(folder, {"trip/a.jpg": data})
    os.utime(folder / "trip/a.jpg", (60, 60))
    add(db, folder, relative_to=folder, metadata=lambda path: {"stars": 3})
    assert add(db, folder, relative_to=folder, metadata=lambda path: {"stars": 5}) == Report(updated=1)
    record = db.get("trip/a.jpg")
    assert record.metadata == {
        "name": "a.jpg",
        "folder": "trip",
        "size": len(data),
        "modified": "1970-01-01T00:01:00.000000+00:00",
        "width": 1200,
        "height": 1600,
        "format": "JPEG",
        "camera": "Canon R5",
        "taken": "2024-05-06T07:08:09",
        "stars": 5,
    }
    assert images.decode(record.thumbnail()).size == (240, 320)


def test_linked_folders_are_followed_once(db, folder, tmp_path):
    write(tmp_path, {"photos/z/1.jpg": photo(1), "elsewhere/2.jpg": photo(2)})
    for name, target in {"again": "z", "loop": ".", "out": "../elsewhere"}.items():
        (folder / name).symlink_to(target)
    assert add(db, folder, relative_to=folder) == Report(added=2)
    assert sorted(db) == ["out/2.jpg", "z/1.jpg"]


def test_ctrl_c_keeps_what_was_extracted(db, folder):
    def interrupt(stage, done, total):
        if done == 7:
            raise KeyboardInterrupt

    write(folder, album(20))
    with pytest.raises(KeyboardInterrupt):
        add(db, folder, progress=interrupt)
    assert add(db, folder) == Report(added=13, unchanged=7)


def test_a_killed_run_resumes(folder, tmp_path):
    script = """if True:
        import os, sys, encdb
        from encdb.ingest import add, adding
        from tests.photos import Swatch
        adding._COMMIT_ROWS = 8
        db = encdb.create(sys.argv[1], encdb.Key.from_bytes(bytes(range(32))), extractor=Swatch())
        add(db, sys.argv[2], progress=lambda stage, done, total: done == 25 and os.kill(os.getpid(), 9))
    """
    write(folder, album(40))
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "db", folder], cwd=Path(__file__).parents[2])
    assert done.returncode == -9
    with encdb.open(tmp_path / "db", encdb.Key.from_bytes(bytes(range(32))), extractor=Swatch()) as db:
        report = add(db, folder)
        assert report.unchanged in (16, 24)
        assert len(db) == report.added + report.unchanged == 40
        db.check()


def test_a_failed_commit_is_raised(db, folder):
    write(folder, album(2))
    with pytest.raises((TypeError, ValueError)):
        add(db, folder, metadata=lambda path: {"bad": object()})
    assert len(db) == 0


def test_a_reindex_meanwhile_stops_the_run_and_mixes_no_vectors(db, folder):
    other = Swatch()
    other.state = {"other": np.ones(1)}
    write(folder, album(3))
    with pytest.raises(encdb.ExtractorError, match="reindexed"):
        add(db, folder, progress=lambda stage, done, total: done == 2 and db.reindex(other))
    assert len(db) == 0


@pytest.mark.parametrize("count", [1, 2, 20])
def test_add_fits_by_itself_on_however_few_photos(make_db, folder, count):
    db = make_db(extractor="vlad-sift,words=4,pca=32,bits=32")
    write(folder, {**album(count), "cut.jpg": photo(9)[:1500]})
    assert add(db, folder, relative_to=folder).added == count
    write(folder, album(25))
    assert add(db, folder, relative_to=folder).unchanged == count
    assert [db.search(photo(seed), k=1).ids for seed in (0, 24)] == [["000.jpg"], ["024.jpg"]]


def test_the_sample_is_drawn_from_every_folder(make_db, folder, monkeypatch):
    monkeypatch.setattr(adding, "FIT_SAMPLE", 12)
    write(folder, {f"{seed // 15}/{seed}.jpg": photo(seed) for seed in range(45)})
    seen = []
    add(make_db(extractor="vlad-orb,words=2,pca=8"), folder, labels=lambda path: seen.append(path) or path.parent)
    assert (len(seen), len({path.parent for path in seen})) == (12, 3)


def test_fitting_shows_progress_and_costs_no_second_run_of_the_model(make_db, folder, monkeypatch):
    monkeypatch.setattr(adding, "FIT_SAMPLE", 12)
    inner, counts, steps = Swatch(), [], []
    inner.embed = lambda prepared: counts.append(len(prepared)) or Swatch().embed(prepared)
    db = make_db(extractor=Reduced(inner, pca=8))
    write(folder, album(20))
    add(db, folder, progress=lambda *step: steps.append(step))
    assert sum(counts) == 20
    assert steps[:13] == [("fitting", done, 12) for done in range(13)]
    for record in db.records():
        assert record.vector == pytest.approx(db.extractor.features([record.image()]).vectors[0], abs=1e-5)


def test_with_nothing_to_fit_on_the_damage_is_still_listed(make_db, folder):
    db = make_db(preset="ppcbir")
    write(folder, {"cut.jpg": photo(0)[:1500]})
    assert "truncated" in add(db, folder).damaged[0].cause
    assert not db.extractor.fitted


def test_bad_requests_write_nothing(db, make_db, folder):
    write(folder, album(1))
    with pytest.raises(FileNotFoundError):
        add(db, [folder, folder / "typo"])
    with pytest.raises(ValueError, match="not inside"):
        add(db, folder, relative_to=folder / "inner")
    with pytest.raises(encdb.ExtractorError):
        add(make_db(dim=3), folder)
    assert len(db) == 0
