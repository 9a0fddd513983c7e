import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from encdb.cli import main
from tests.photos import photo

ROOT = Path(__file__).parents[2]


class Shell:
    """Runs commands in this process, and checks their exit codes."""

    def __call__(self, *arguments, code=0, input=None, **env):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=input, env=env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def error(self, *arguments, code=2, **options):
        """The message of a command that fails: one line, with nothing on standard output."""
        result = self(*arguments, code=code, **options)
        assert result.stdout == "" and result.stderr.count("\n") == 1, result.output
        return result.stderr

    def start(self, *arguments, env=(), **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [sys.executable, "-m", "encdb", *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | dict(env), text=True, **options)


@pytest.fixture
def cli(tmp_path, monkeypatch, key):
    """In an empty folder with the key file `k` as ENCDB_KEY, and `swatch` installed as a plugin."""
    info = tmp_path / "site" / "swatch-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: swatch\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[encdb.extractors]\nswatch = tests.photos:Swatch\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(info.parent), str(ROOT)]))
    for name in [name for name in os.environ if name.startswith("ENCDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ENCDB_KEY", "k")
    monkeypatch.setattr("encdb.cli.output._Announcer.said", True)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    key.save("k")
    return Shell()


@pytest.fixture
def photos(cli):
    """photos/2023/0.jpg to 2.jpg and photos/2024/3.jpg to 5.jpg, and the empty database `db` for them."""
    for number in range(6):
        path = Path("photos", str(2023 + number // 3), f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo(number))
    cli("init", "db", "--extractor", "swatch")


@pytest.fixture
def album(cli, photos):
    """`db` holds the photos, under ids such as 2023/0.jpg."""
    cli("add", "db", "photos", "--relative-to", "photos")
