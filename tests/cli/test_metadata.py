import json
from pathlib import Path

import numpy as np
import pytest

from encdb.cli.metadata import for_photos, for_vectors
from encdb.cli.tables import Hints

CLEAN = (
    "file,place,rating,weight,day,liked,postcode\n"
    '0.jpg,"Paris, France",4,1.5,2024-03-25,true,01234\n'
    "4.jpg,Zürich,5,-1234.25,2023-11-02,false,80331\n"
)
FIELDS = ["place", "rating", "weight", "day", "liked", "postcode"]
EXPECTED = {
    "0.jpg": dict(zip(FIELDS, ["Paris, France", 4, 1.5, "2024-03-25", True, "01234"], strict=True)),
    "4.jpg": dict(zip(FIELDS, ["Zürich", 5, -1234.25, "2023-11-02", False, "80331"], strict=True)),
}
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = (
    "\ufeffUrlaub 2024;;;;;;\r\n;;;;;;\r\nFile Name;Place;Rating;Weight;Day;Liked;Postcode\r\n"
    "0.JPG;Paris, France;4;1,5;25.03.2024;TRUE;01234\r\n;;;;;;\r\n4.JPG;Zürich;5;-1.234,25;02.11.2023;FALSE;80331\r\n"
)
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";").replace("; ", ", "),
    "tabs": CLEAN.replace(",", "\t").replace("\t ", ", "),
    "Excel's separator line": "sep=,\n" + CLEAN,
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n,,,,,,\n"),
    "title rows": "Photo\nExported by,Anna\n\n" + CLEAN,
    "upper case": f"{HEADER.upper()}\n{BODY}",
    "spaces": CLEAN.replace(",", ", ").replace(",  ", ", "),
    "index column": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    "joined files": CLEAN + CLEAN,
    "American": CLEAN.replace("2024-03-25", "3/25/24").replace("2023-11-02", "11/2/23"),
    "accounts": CLEAN.replace("-1234.25", '"(1,234.25)"'),
    "Windows paths": CLEAN.replace("0.jpg", "2023\\0.jpg").replace("4.jpg", ".\\2024\\4.jpg"),
    "no extensions": CLEAN.replace(".jpg", ""),
    "German Excel": GERMAN,
    "JSON Lines": "\ufeff" + "\r\n\r\n".join(json.dumps({"File": name, **row}) for name, row in EXPECTED.items()),
    "JSON array": json.dumps([{"path": name, **row} for name, row in EXPECTED.items()], indent=2),
}


def read(content, **hints):
    Path("m.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    fields, unmatched = for_photos(Path("m.txt"), [Path("photos")], Hints(**hints))
    assert unmatched == []
    return {path.name: row for path, row in fields.items()}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(photos, form):
    assert repr(read(SAVED[form])) == repr(EXPECTED)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("file,a\n0.jpg,1".encode("utf-16-le"), "UTF-16"),
        ("", "no rows"),
        ("file,place\n", "no rows"),
        ("picture,place\n0.jpg,Oslo", "--id-column one of: picture, place"),
        ("file,Place,place\n0.jpg,a,b", "two columns are named 'place'"),
        ("file,place\n0.jpg,Paris, France\n1.jpg,Oslo", "line 2: 3 cells"),
        ('file,place\n0.jpg,"Paris\n1.jpg,Oslo', "line 2: a quote"),
        ("file,place\n0.jpg,Paris\n\n0.jpg,Oslo", "line 4: '0.jpg' has other values on line 2"),
        ("file;price\n0.jpg;7\n1.jpg;1.234", r"line 3.*'price'.*1.234 \(--decimal point\) or 1234"),
        ('file,price\n0.jpg,"1,234"', "--decimal comma"),
        ("file,day\n0.jpg,01/02/2024", r"2024-02-01 \(--dates dmy\) or 2024-01-02"),
        ('{"file": "0.jpg"}\n{"file": 1.jpg}', "line 2: not valid JSON"),
        ('{"file": "0.jpg"}\n7', "line 2: a row must be a JSON object"),
        pytest.param('{"file": "0.jpg", "x": ' + "[" * 100_000, "nested too deep", id="deep"),
        ('{"file": "0.jpg"}\n{"file": "1.jpg", "x": 1' + "0" * 30 + "}", "line 2: the metadata holds an integer"),
    ],
)
def test_an_unclear_file_names_the_cause(photos, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_hints_settle_what_is_unclear(photos):
    text = "picture;price;day;lens\n0.jpg;1.234;01/02/2024 14:30;1.10"
    found = read(text, id_column="Picture", decimal="comma", dates="dmy", text=["Lens"])
    assert found == {"0.jpg": {"price": 1234, "day": "2024-02-01T14:30:00", "lens": "1.10"}}


def test_missing_values_are_left_out_and_stray_text_is_pointed_at(photos):
    with pytest.warns(UserWarning, match="'b' is stored as text, since 'about 3' on line 4"):
        found = read("file,a,b,country\n0.jpg,1,1,NA\n1.jpg,#N/A,2,NO\n2.jpg,,about 3,")
    assert list(found.values()) == [{"a": 1, "b": "1", "country": "NA"}, {"b": "2", "country": "NO"}, {"b": "about 3"}]


def test_equal_file_names_need_their_folders(photos):
    Path("photos/2024/0.jpg").write_bytes(Path("photos/2023/0.jpg").read_bytes())
    with pytest.raises(ValueError, match=r"line 2: '0\.jpg' could be .*2023/0\.jpg or .*2024/0\.jpg"):
        read("file,a\n0.jpg,1")
    assert read("id,name,a\n77,2024/0.jpg,1") == {"0.jpg": {"id": "77", "a": 1}}


def test_add_stores_the_fields_and_reports_rows_that_match_no_photo(cli, photos):
    Path("m.csv").write_bytes((GERMAN + "gone.jpg;Oslo\r\n").encode())
    result = cli("add", "db", "photos", "--metadata", "m.csv", "--json", code=1)
    assert json.loads(result.stdout)["unmatched"] == [{"line": 7, "name": "gone.jpg"}]
    assert "line 7: no photo is named 'gone.jpg'" in result.stderr
    (found,) = cli.json("list", "db", "--where", "rating>4")
    assert found["metadata"].items() >= EXPECTED["4.jpg"].items()


def test_a_listing_can_be_edited_and_added_back(cli, album):
    Path("m.csv").write_text("file,note\n1.jpg,=1+1\n2.jpg,old")
    adding = "add", "db", "photos", "--relative-to", "photos", "--metadata", "m.csv"
    cli(*adding)
    Path("m.csv").write_text(cli("list", "db", "--csv", "--fields", "note").stdout.replace("old", "new"))
    assert cli.json(*adding)["updated"] == 1
    assert [each["metadata"]["note"] for each in cli.json("get", "db", "2023/1.jpg", "2023/2.jpg")] == ["=1+1", "new"]


@pytest.mark.parametrize(
    ("text", "id_type", "ids"),
    [
        ("Title\nID;kind\n7;image\n8;id", None, [7, 8]),
        ("id,kind\n7,image\n8,id", str, ["7", "8"]),
        ("id,kind\n007,image\n8,id", None, ["007", "8"]),
        ('{"id": "7", "kind": "image"}\n{"id": "8", "kind": "id"}', None, ["7", "8"]),
    ],
)
def test_rows_go_to_vectors_in_order(cli, text, id_type, ids):
    Path("m.txt").write_text(text)
    assert for_vectors(Path("m.txt"), 2, id_type, Hints()) == (ids, [{"kind": "image"}, {"kind": "id"}])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id\n1", "1 rows from line 2 on, and there are 2"),
        ("id\n1\n1", "already on line 2"),
        ("id,a\n1,x\n,y", "missing"),
    ],
)
def test_rows_must_fit_the_vectors(cli, text, cause):
    np.save("x.npy", np.eye(2))
    Path("m.csv").write_text(text)
    cli("init", "db", "--dim", 2)
    assert cause in cli.error("add", "db", "x.npy", "--metadata", "m.csv")
    Path("m.csv").write_text("My vectors\n\ncolour,n\nred,1\nblue,2")
    cli("add", "db", "x.npy", "--metadata", "m.csv")
    assert cli.json("list", "db", "--where", "colour=blue") == [{"id": 1, "metadata": {"colour": "blue", "n": 2}}]
