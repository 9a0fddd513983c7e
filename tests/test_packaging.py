"""The wheel, with this environment's dependencies. `.ci/packaging` installs it, and from git, into new ones."""

import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.examples import ROOT, run_python, without_photos


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    (path,) = folder.glob("encdb-*-py3-none-any.whl")
    with ZipFile(path) as archive:
        yield archive


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    sources = [path for path in (ROOT / "encdb").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT).as_posix() for path in sources}
    assert {"encdb/py.typed", "encdb/gallery/static/index.html"} <= packed


def test_an_install_with_no_writable_cache_folder_runs_the_readme(wheel, tmp_path):
    site, work, home = tmp_path / "site", tmp_path / "work", tmp_path / "home"
    wheel.extractall(site)
    work.mkdir()
    # Modes do not stop root, so a file stands where each cache folder would go.
    for blocked in [home, *(path.parent / "__pycache__" for path in site.rglob("__init__.py"))]:
        blocked.touch()
    before = set(site.rglob("*"))
    kernel = "encdb.index.validity._first_invalid"
    origin = f"print(encdb.__file__, {kernel}.stats.cache_path)  # {site}/encdb/__init__.py None"
    env = {"PYTHONPATH": str(site), "HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": str(home)}
    run_python([*without_photos(ROOT / "README.md"), origin], work, **env)
    assert set(site.rglob("*")) == before
