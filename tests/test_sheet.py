from base64 import b64decode
from html.parser import HTMLParser

import numpy as np
import pytest

import encdb
from encdb import sheet
from encdb.extractors import decode
from tests.photos import Swatch, difference, photo, picture

HOSTILE = ['"><script>alert(1)<\\script>', "x' onmouseover='alert(1)", "$x$ \x1b[2J\udcff"]


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        return [decode(b64decode(value.partition(",")[2])) for name, value in self.attributes if name == "src"]


@pytest.mark.parametrize("thumbnails_stored", [True, False])
def test_hits_show_as_their_thumbnails_in_order(make_db, thumbnails_stored):
    db, images = make_db(extractor=Swatch()), [photo(seed) for seed in range(4)]
    db.insert(range(4), None if thumbnails_stored else Swatch().features(images).vectors, images)
    hits = db.search(photo(2), 3)
    shown = Parsed(hits._repr_html_()).pictures
    assert len(shown) == 3 and all(difference(each, picture(id)) < 20 for each, id in zip(shown, hits.ids, strict=True))


def test_stored_text_stays_text(make_db):
    db = make_db(extractor=Swatch())
    db.insert(HOSTILE, images=[photo(0)] * 3, metadata=[{text: text, "width": text, "height": 1} for text in HOSTILE])
    for html in db.search(photo(0))._repr_html_(), sheet.page(HOSTILE[0], [(HOSTILE[0], db.get_many(HOSTILE))]):
        page = Parsed(html)
        assert "script" not in page.tags and not [name for name, _ in page.attributes if name.startswith("on")]
        assert HOSTILE[0] in page.text and "\x1b" not in html and ">$x$" not in html


def test_hits_with_no_picture_to_show_still_have_their_ids(make_db):
    db = make_db(extractor=Swatch())
    db.insert(["photo"], images=[photo(0)])
    db.insert([f"bare{row}" for row in range(60)], np.ones((60, Swatch.dim)))
    with encdb.open(db.location, db.grant("search"), extractor=Swatch()) as searcher:
        page = Parsed(searcher.search(photo(0), 100)._repr_html_())
    assert page.pictures == [] and page.text.startswith("photo") and page.text.endswith("and 11 more")
