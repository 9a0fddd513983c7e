import struct
import warnings
import zlib
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from encdb import ImageError
from encdb.extractors import decode, images, read_image
from tests.photos import difference, photo, picture, saved

FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF"]


def png_header(width, height):
    body = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + body + struct.pack(">I", zlib.crc32(body)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(format, orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    data = saved(picture(0), format, exif=tags)
    upright = ImageOps.exif_transpose(Image.open(BytesIO(data)))
    image = decode(data)
    assert difference(image, upright) == 0
    assert (image.info["width"], image.info["height"]) == ((120, 160) if orientation >= 5 else (160, 120))
    assert difference(decode(read_image(Image.open(BytesIO(data)))), upright) == 0


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "CMYK", "YCbCr", "HSV", "LAB", "RGBX"])
def test_a_pil_image_of_any_colour_mode_gives_its_picture(mode):
    assert difference(decode(read_image(picture(1).convert(mode))), picture(1)) < 3


@pytest.mark.parametrize(
    ("kind", "white"), [(np.uint16, 65535), (np.uint16, 4095), (np.int32, 65535), (np.float32, 1), (np.float32, 255)]
)
def test_deep_grey_keeps_its_tones(kind, white):
    grey = picture(2).convert("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(kind))
    assert difference(decode(saved(deep, "TIFF")), grey.convert("RGB")) < 1


def test_the_colour_under_transparency_does_not_show():
    clear = picture(3).convert("RGBA")
    clear.putalpha(0)
    assert decode(saved(clear, "PNG")).getextrema() == ((255, 255),) * 3


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    data = saved(picture(4), format, save_all=True, append_images=[picture(5)], lossless=True)
    assert difference(decode(data), picture(4)) < 1


def test_a_colour_profile_is_applied_and_a_broken_one_ignored(data):
    from pillow_heif import open_heif

    display_p3 = open_heif(data / "formats/pillow_heif/arrow.heic").info["icc_profile"]
    wide = Image.new("RGB", (8, 8), (234, 51, 35))  # The red of sRGB, in Display P3.
    assert decode(saved(wide, "PNG", icc_profile=display_p3)).getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=4)
    assert difference(decode(saved(wide, "PNG", icc_profile=b"junk")), wide) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_reduced_decoding_keeps_the_picture_and_the_true_size(format):
    small = decode(saved(picture(6, (2400, 1800)), format), 224)
    assert 224 <= min(small.size) <= 450
    assert (small.info["width"], small.info["height"]) == (2400, 1800)
    assert difference(small, picture(6, small.size)) < 5


@pytest.mark.parametrize(
    ("make", "model", "taken", "expected"),
    [
        ("NIKON CORPORATION", "NIKON D750", "2021:03:04 05:06:07", ("NIKON D750", "2021-03-04T05:06:07")),
        ("Apple", "iPhone 15\0\0", "2021-03-04 05:06:07", ("Apple iPhone 15", "2021-03-04T05:06:07")),
        ("", "Pixel", "0000:00:00 00:00:00", ("Pixel", None)),
        (" ", "", "    :  :     :  :  ", (None, None)),
    ],
)
def test_camera_and_date(make, model, taken, expected):
    tags = Image.Exif()
    tags.update({ExifTags.Base.Make: make, ExifTags.Base.Model: model})
    tags.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
    facts = decode(saved(picture(0), exif=tags)).info
    assert (facts.get("camera"), facts.get("taken")) == expected


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_mangled_tags_do_not_cost_the_photo():
    assert decode(saved(picture(0), exif=b"Exif\0\0II*\0\xff\xff\xff\x7fjunk")).size == (160, 120)


def test_a_thumbnail_is_small_and_carries_no_tags():
    tags = Image.Exif()
    tags[ExifTags.Base.Model] = "Planted"
    data = images.thumbnail(decode(saved(picture(0, (1600, 1200)), exif=tags, comment="Planted")))
    assert Image.open(BytesIO(data)).size == (320, 240)
    assert b"Planted" not in data


def test_200_megapixels_decode_and_pillows_limit_is_put_back():
    data, limit = saved(Image.new("L", (16320, 12240), 90), quality=30), Image.MAX_IMAGE_PIXELS
    with warnings.catch_warnings(action="error"):
        image = decode(data, 224)
    assert (image.info["width"], image.getpixel((0, 0))) == (16320, pytest.approx((90, 90, 90), abs=2))
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_385, 1_000_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(ImageError, match="over the limit"):
        decode(png_header(side, side))


def test_too_many_bytes_are_refused_unread(tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(ImageError, match="over the limit"):
        read_image(tmp_path / "huge.jpg")


@pytest.mark.parametrize("data", [b"", b"BMW service notes", b"%!PS-Adobe-3.0 EPSF-3.0\n", photo(0)[:900]])
def test_what_is_no_whole_image_is_refused(data):
    with pytest.raises(ImageError):
        decode(data)


def test_only_image_sources_are_read():
    with pytest.raises(TypeError):
        read_image(3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4), st.integers(0, 3000))
def test_damage_gives_an_image_or_an_image_error(format, edits, length):
    data = bytearray(saved(picture(0, (24, 18)), format))
    for position, value in edits:
        data[position % len(data)] = value
    try:
        assert decode(bytes(data[:length]), 32).mode == "RGB"
    except ImageError as error:
        assert str(error)
