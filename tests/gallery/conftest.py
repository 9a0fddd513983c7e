import pytest

from tests.browser import serving
from tests.photos import Swatch, photo, picture, saved


@pytest.fixture
def db(make_db):
    """album/0.jpg to album/7.jpg, and a larger copy of the fourth."""
    db = make_db(extractor=Swatch())
    images = [*map(photo, range(8)), saved(picture(3, (320, 240)), "TIFF")]
    metadata = [{"place": "New York" if number < 3 else "Oslo", "stars": number} for number in range(9)]
    db.insert([*(f"album/{number}.jpg" for number in range(8)), "copy.tif"], images=images, metadata=metadata)
    return db


@pytest.fixture
def gallery(db):
    with serving(db, writable=True) as gallery:
        yield gallery
