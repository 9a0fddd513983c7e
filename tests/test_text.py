import pytest
from hypothesis import given
from hypothesis import strategies as st

from encdb.text import parse_where, shown

ROWS = [{"year": 2023}, {"year": "2024"}, {"year": 2024, "ok": True}, {"day": "2024-05-06", "a b": "x=y"}, {"n": "007"}]


@pytest.mark.parametrize(
    ("conditions", "rows"),
    [
        (["year=2024"], [1, 2]),
        ([' year == "2024" '], [1]),
        (["year!=2024"], [0, 3, 4]),
        (["year<2024"], [0]),
        (["year>=2024", "ok=true"], [2]),
        (["day>=2024", "day<2024-06"], [3]),
        (["a b=x=y"], [3]),
        (["n=007"], [4]),
        (["n=7"], []),
        (['{"$or": [{"year": 2023}, {"ok": {"$exists": true}}]}'], [0, 2]),
        ([], [0, 1, 2, 3, 4]),
    ],
)
def test_typed_filters(make_db, conditions, rows):
    db = make_db(dim=1)
    db.insert(range(len(ROWS)), [[1]] * len(ROWS), metadata=ROWS)
    assert sorted(db.ids(parse_where(conditions))) == rows


@pytest.mark.parametrize("text", ["", "year", "=3", "year=>3", "year<>3", "{", '{"a":' * 100_000], ids=range(7))
def test_what_is_no_filter_is_refused(text):
    with pytest.raises(ValueError, match="filter"):
        parse_where([text])


@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp", "L", "P"])))
def test_shown_text_is_printable_and_otherwise_unchanged(text):
    assert shown(text).isprintable() and shown({"a": [text]}).isprintable()
    assert shown(text) == text or not text.isprintable()
