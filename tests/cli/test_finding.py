import csv
import json
import re
from io import StringIO
from pathlib import Path

import numpy as np
import pytest

import encdb
from tests.photos import photo, picture, saved

HOSTILE = [
    "<script>alert(1)</script>",
    "../../x",
    "/etc/x",
    "=1+1",
    "\x1b]0;title\x07\x9b2J",
    "a\nb\u202egpj.exe",
    "..",
]


def ids(found):
    return [each["id"] for each in found]


def test_search_prints_a_table(cli, album):
    Path("query.png").write_bytes(saved(picture(4, (300, 200)), "PNG"))
    lines = cli("search", "db", "query.png", "-k", 2, "--fields", "folder, width").stdout.splitlines()
    assert lines[0] == "distance  id          folder  width" and len(lines) == 3
    assert re.fullmatch(r"  0\.00\d\d  2024/4\.jpg  2024    160", lines[1])


def test_search_options(cli, album):
    query = "photos/2023/1.jpg"
    found = cli.json("search", "db", query)
    assert found[0]["id"] == "2023/1.jpg" and len(found) == 6
    assert [each["distance"] for each in found] == sorted(each["distance"] for each in found)
    assert ids(cli.json("search", "db", "-", "--exact", input=photo(1))) == ids(found)
    assert ids(cli.json("search", "db", "--like", "2023/1.jpg", "--probes", 3)) == ids(found)[1:]
    assert ids(cli.json("search", "db", query, "--max-distance", 0.1)) == ["2023/1.jpg"]
    assert ids(cli.json("search", "db", query, "--where", "folder=2024")) == [id for id in ids(found) if "2024" in id]
    assert cli.json("search", "db", query, "--where", "folder=1999") == []
    both = cli.json("search", "db", query, "photos/2024/5.jpg", "-k", 1)
    assert [(each["query"], each["id"]) for each in both] == [
        (query, "2023/1.jpg"),
        ("photos/2024/5.jpg", "2024/5.jpg"),
    ]


def test_a_sheet_is_private_and_replaces_only_another_sheet(cli, album):
    for k in (2, 3):
        cli("search", "db", "photos/2023/1.jpg", "-k", k, "--html", "sheet.html")
        assert Path("sheet.html").read_text().count('<img src="data:image/jpeg') == k
    assert Path("sheet.html").stat().st_mode & 0o777 == 0o600
    assert "not a contact sheet" in cli.error("search", "db", "photos/2023/1.jpg", "--html", "k")


def test_get_saves_originals_and_replaces_nothing(cli, photos):
    cli("add", "db", "photos")
    assert re.search(r"^width +160$", cli("get", "db", "photos/2023/1.jpg").stdout, re.M)
    assert cli("get", "db", "./photos/2023/1.jpg", "-o", "-").stdout_bytes == photo(1)
    Path("out").mkdir()
    Path("out/1.jpg").symlink_to("../elsewhere")
    assert cli("get", "db", "photos/2023/1.jpg", "photos/2023/2.jpg", "-o", "out").stdout == "out/1-2.jpg\nout/2.jpg\n"
    assert Path("out/1-2.jpg").read_bytes() == photo(1) and not Path("elsewhere").exists()


def test_list_forms(cli, album):
    assert (
        cli("list", "db", "--ids", "--where", "folder!=2023", "--where", "name<5").stdout == "2024/3.jpg\n2024/4.jpg\n"
    )
    assert len(cli("list", "db", "--limit", 2).stdout.splitlines()) == 3
    assert cli("list", "db", "--count", "--where", '{"name": {"$in": ["0.jpg", "5.jpg"]}}').stdout == "2\n"
    assert {row["width"] for row in csv.DictReader(StringIO(cli("list", "db", "--csv").stdout))} == {"160"}


def test_json_has_no_nan(cli, key):
    with encdb.create("db", key, dim=2) as db:
        db.insert([1], np.ones((1, 2)), metadata=[{"x": float("nan")}])
    assert cli.json("list", "db") == [{"id": 1, "metadata": {"x": None}}]
    assert "integers" in cli.error("get", "db", "one")


def test_duplicates(cli, album):
    assert cli.json("duplicates", "db") == []
    Path("photos/copy.png").write_bytes(saved(picture(2, (320, 240)), "PNG"))
    cli("add", "db", "photos", "--relative-to", "photos")
    assert list(map(sorted, cli.json("duplicates", "db"))) == [["2023/2.jpg", "copy.png"]]
    assert re.search(r"1  copy.png +320 +240", cli("duplicates", "db", "--html", "twins.html").stdout)
    assert Path("twins.html").read_text().count("<img") == 2


@pytest.fixture
def hostile(cli, photos, key):
    with encdb.open("db", key) as db:
        db.insert(HOSTILE, images=[photo(0)] * len(HOSTILE), metadata=[{text: text} for text in HOSTILE])


@pytest.mark.parametrize(
    "command",
    ["list", "list --ids", "list --csv", "list --json", "duplicates", "search photos/2023/0.jpg", "get", "get x"],
)
def test_stored_text_cannot_drive_a_terminal(cli, hostile, command):
    name, *rest = command.split()
    missing = rest == ["x"]
    rest = ["\x1b[2Jx"] if missing else HOSTILE if name == "get" else rest
    output = cli(name, "db", *rest, code=4 if missing else 0).output
    assert output.replace("\n", "").isprintable() and "a\nb" not in output
    assert "1b" in output


def test_csv_holds_no_formula(cli, hostile):
    cells = [cell for row in csv.reader(StringIO(cli("list", "db", "--csv").stdout)) for cell in row]
    assert cells.count("'=1+1") == 3 and not any(cell.startswith("=") for cell in cells)


def test_get_and_export_write_only_inside_their_folder(cli, hostile, tmp_path):
    before = set(tmp_path.rglob("*"))
    Path("a/b").mkdir(parents=True)
    cli("get", "db", *HOSTILE, "-o", "a/b/got")
    cli("export", "db", "a/b/exported")
    written = [path.relative_to(Path.cwd()) for path in set(tmp_path.rglob("*")) - before if path.is_file()]
    assert len(written) == 2 * len(HOSTILE) + 2
    assert all(re.fullmatch(r"a/b/(got|exported(/images)?)/\w[\w.-]*", str(path)) for path in written)
    lines = Path("a/b/exported/records.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["id"] for line in lines) == sorted(HOSTILE) and "".join(lines).isprintable()
