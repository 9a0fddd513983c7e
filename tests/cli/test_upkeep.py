import re
from pathlib import Path

import numpy as np


def test_delete(cli, album):
    cli.error("delete", "db", "2023/0.jpg", "absent", code=4)
    assert cli.json("delete", "db", "2023/0.jpg") == {"deleted": 1}
    assert cli("delete", "db", "--where", "folder=2024").stdout == "Deleted 3 records.\n"
    assert sorted(cli("list", "db", "--ids").stdout.split()) == ["2023/1.jpg", "2023/2.jpg"]


def test_info_is_readable(cli, album):
    shown = cli("info", "db").stdout
    assert all(re.search(f"^{row}$", shown, re.M) for row in ("records +6", "extractor +swatch", r"bytes +[\d.]+ kB"))


def test_backup_and_copy_open_with_the_same_key(cli, album):
    cli("backup", "db", "backup")
    assert cli.json("copy", "backup", "copy", ENCDB_KEY=None)["blocks"] > 0
    cli("delete", "db", "2023/0.jpg")
    assert cli.json("check", "copy")["records"] == 6
    cli.error("check", "copy", "--min-version", cli.json("info", "db")["version"], code=5)


def test_compact_shrinks_the_file(cli):
    np.save("x.npy", np.random.default_rng(0).normal(size=(2000, 128)))
    cli("init", "db", "--dim", 128)
    cli("add", "db", "x.npy")
    cli("delete", "db", *range(1900))
    before = Path("db/data.mdb").stat().st_size
    assert "100 records" in cli("compact", "db").stdout
    assert Path("db/data.mdb").stat().st_size < before / 3


def test_export_takes_a_filter(cli, album):
    assert cli.json("export", "db", "out", "--where", "name=4.jpg") == {"exported": 1}
    assert [path.read_bytes() for path in Path("out/images").iterdir()] == [Path("photos/2024/4.jpg").read_bytes()]
