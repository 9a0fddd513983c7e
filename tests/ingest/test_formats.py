from io import BytesIO

import numpy as np
from PIL import Image, ImageCms, ImageOps

from encdb.ingest import add
from tests.photos import Swatch

# Scientific TIFFs that hold a few bits of a 16-bit range, and the value that is white in them.
WHITE = {"12in16bit.tif": 4095, "16bit.MM.cropped.tif": 1023, "16bit.cropped.tif": 1023, "16bit.deflate.tif": 1023}


def plain_copy(path):
    """The picture as a viewer shows it, made without encdb."""
    from pillow_heif import open_heif

    image = open_heif(path).to_pillow() if path.suffix in (".heic", ".heif") else Image.open(path)
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):
        values = np.asarray(image)
        grey = values / WHITE.get(path.name, 65535) * 255
        image = Image.fromarray(np.where(values == image.info.get("transparency"), 255, grey.round()).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile:
        image = ImageCms.profileToProfile(image, BytesIO(profile), ImageCms.createProfile("sRGB"))
    return Image.fromarray(np.asarray(image))


def test_every_format_is_stored_comes_back_and_finds_its_plain_copy(make_db, data):
    folder = data / "formats"
    files = sorted(path for path in folder.glob("*/*") if not path.name.startswith("LICENSE"))
    db = make_db(extractor=Swatch())
    report = add(db, folder, relative_to=folder)
    assert (report.added, report.damaged) == (len(files), [])
    lost = []
    for path in files:
        id = path.relative_to(folder).as_posix()
        assert db.get(id).image() == path.read_bytes()
        # Many files hold one picture, so any of those may come first.
        if id not in db.search(plain_copy(path), k=40, max_distance=1e-3).ids:
            lost.append(id)
    assert not lost
