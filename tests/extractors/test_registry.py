import os
import re
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from encdb import ExtractorError
from encdb.extractors import build
from encdb.presets import PRESETS
from tests.photos import Swatch, photo

MANUAL = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
PLUGIN = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))

# A None in sys.modules makes the import fail as it does when the package is not installed.
WITHOUT_EXTRAS = "import sys; sys.modules.update(dict.fromkeys(['torch', 'timm', 'cv2', 'pillow_heif']))\n"


def run(script, folder, **environment):
    command = [sys.executable, "-c", WITHOUT_EXTRAS + textwrap.dedent(script)]
    done = subprocess.run(command, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_options_come_from_the_spec_and_keywords_win():
    assert build("vlad-sift, words=4").dim == 512
    assert build("vlad-sift,words=4", words=8).dim == 1024
    reduced = build("vlad-orb,pca=48,bits=64")
    assert (reduced.name, reduced.dim, reduced.bits, reduced.fitted) == ("vlad-orb", 48, 64, False)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("vlad-sift,words=1", "words"),
        ("vlad-sift,words=65", "words"),
        ("vlad-sift,words=many", "words"),
        ("vlad-sift,words", "OPTION=VALUE"),
        ("vlad-sift,colour=1", "colour"),
        ("dinov2,bits=31", "bits"),
        ("dinov2,bits=257", "bits"),
        ("dinov2,pca=0", "pca"),
        ("dinov2,pca=385", "384"),
        ("timm", "model"),
    ],
)
def test_a_bad_option_is_named(spec, cause):
    with pytest.raises(ValueError, match=cause):
        _ = build(spec).dim


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ExtractorError, match="dinov2"):
        build("dino")


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_each_preset_builds_under_its_scheme(preset):
    assert preset.scheme in build(preset.extractor, **preset.options).schemes


def test_the_manuals_plugin_is_installed_and_used_by_name_without_torch(tmp_path):
    wheel, about = tmp_path / "colours-1.0-py3-none-any.whl", "colours-1.0.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("colours.py", PLUGIN)
        archive.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: colours\nVersion: 1.0\n")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{about}/entry_points.txt", "[encdb.extractors]\ncentred = colours:Centred\n")
        archive.writestr(f"{about}/RECORD", "")
    install = ["install", "--quiet", "--no-index", "--disable-pip-version-check", "--target", tmp_path / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    for seed in range(6):
        (tmp_path / f"{seed}.jpg").write_bytes(photo(seed))
    script = """
        import encdb
        key, files = encdb.Key.generate(), [f"{seed}.jpg" for seed in range(6)]
        with encdb.create("db", key, extractor="centred,grid=5,pca=12") as db:
            db.fit(files)
            db.insert(files, images=files)
        with encdb.open("db", key) as db:
            print(db.extractor.name, db.dim, db.search("4.jpg", k=1).ids[0])
    """
    assert run(script, tmp_path, PYTHONPATH=str(tmp_path / "site")) == ["centred 12 4.jpg"]


def test_the_core_searches_vectors_and_names_each_missing_extra(tmp_path):
    script = """
        import encdb
        from encdb.extractors import build, decode
        from PIL import Image
        key = encdb.Key.generate()
        with encdb.create("db", key, dim=2) as db:
            db.insert(["x", "y"], [[1, 0], [0, 1]])
            print(db.search([0.1, 1], k=1).ids[0])
        for attempt in (
            lambda: encdb.create("photos", key, extractor="dinov2"),
            lambda: build("vlad-sift").fit([Image.new("RGB", (9, 9))]),
            lambda: decode(b"\\0\\0\\0\\x18ftypheic"),
        ):
            try:
                attempt()
            except encdb.MissingExtraError as error:
                print(str(error).split()[-2])
    """
    assert run(script, tmp_path) == ["y", "[vision]", "[vision]", "[heic]"]
    assert not (tmp_path / "photos").exists()


def test_a_plugin_may_annotate_with_names_that_only_a_type_checker_imports(monkeypatch):
    class Typed(Swatch):
        def __init__(self, palette: Palette = None):  # noqa: F821
            super().__init__()

    monkeypatch.setattr("encdb.extractors.registry._find", lambda name: Typed)
    assert type(build("typed,palette=web")) is Typed
