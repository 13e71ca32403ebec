import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import lapilli as lp
from lapilli.models.photos import open_photo

COLOURS = np.kron(
    np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[9, 9, 9], [99, 150, 200], [255] * 3]]),
    np.ones((16, 16, 1)),
).astype(np.uint8)
GREY = COLOURS[..., 1]
# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: COLOURS,
    2: COLOURS[:, ::-1],
    3: COLOURS[::-1, ::-1],
    4: COLOURS[::-1],
    5: COLOURS.swapaxes(0, 1),
    6: np.rot90(COLOURS),
    7: COLOURS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(COLOURS, -1),
}


@pytest.fixture
def reopened(tmp_path):
    def save_and_open(image, suffix, **options):
        image.save(tmp_path / f"photo.{suffix}", quality=100, subsampling=0, **options)
        return np.asarray(open_photo(tmp_path / f"photo.{suffix}"), int)

    return save_and_open


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {}
    path = tmp_path / f"photo.{suffix}"
    Image.fromarray(STORED[orientation].copy()).save(path, exif=exif, **options)
    assert_allclose(np.asarray(open_photo(path), int), COLOURS, atol=2)
    with Image.open(path) as image:
        assert_allclose(np.asarray(open_photo(image), int), COLOURS, atol=2)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("P", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "jpg")]
)
def test_colour_modes_show_the_same_picture(reopened, mode, suffix):
    image = Image.fromarray(COLOURS).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert_allclose(reopened(image, suffix), COLOURS, atol=2)


def test_inks_are_read_through_their_profile(reopened):
    """The least ICC profile of a press: one table, which prints any colour as a grey of L* = 50."""
    curve, corners = bytes(range(256)), bytes([128, 128, 128, 0, 128, 128]) * 8  # black is black
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + curve * 4 + corners + curve * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    image = Image.new("CMYK", (8, 8), (200, 40, 0, 0))
    assert_allclose(reopened(image, "jpg", icc_profile=profile), 119, atol=2)


def test_an_unreadable_ink_profile_is_passed_over(reopened):
    image = Image.fromarray(COLOURS).convert("CMYK")
    assert_allclose(reopened(image, "jpg", icc_profile=b"cut"), COLOURS, atol=2)


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        (GREY, "png"),
        (GREY.astype("<u2") * 257, "png"),
        ((GREY.astype("u2") * 257).astype(">u2"), "tiff"),
        (GREY.astype("<u2") * 257, "pgm"),
        (GREY.astype("f4") / 255, "tiff"),
    ],
)
def test_greyscale_of_any_depth_keeps_its_shades(tmp_path, values, suffix):
    Image.fromarray(values).save(tmp_path / f"grey.{suffix}")
    assert np.array_equal(open_photo(tmp_path / f"grey.{suffix}"), np.dstack([GREY] * 3))


def test_a_dark_sixteen_bit_pgm_stays_dark(tmp_path):
    Image.fromarray(np.full((2, 2), 100, np.uint16)).save(tmp_path / "dark.pgm")
    assert not np.asarray(open_photo(tmp_path / "dark.pgm")).any()


@pytest.mark.parametrize(
    ("image", "options", "shade"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, 255),
        (Image.new("LA", (2, 2), (0, 128)), {}, 127),
        (Image.new("RGB", (2, 2)).convert("P"), {"transparency": 0}, 255),
        (Image.new("I;16", (2, 2)), {"transparency": 0}, 255),
    ],
)
def test_transparency_is_laid_on_white(reopened, image, options, shade):
    assert reopened(image, "png", **options).tolist() == [[[shade] * 3] * 2] * 2


def test_what_is_no_photo_says_what_it_is(tmp_path, monkeypatch):
    path = tmp_path / "photo.jpg"
    Image.fromarray(COLOURS).save(path)
    whole = path.read_bytes()
    causes = {whole[:-40]: "cut", b"": "empty", b"<html>": "not an", b"\0\0\0\x18ftypheic": "HEIC"}
    for content, cause in causes.items():
        path.write_bytes(content)
        with pytest.raises(lp.FormatError, match=f"photo.jpg is .*{cause}"):
            open_photo(path)
    path.write_bytes(whole)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(lp.LimitError, match="too large"):
        open_photo(path)
    with pytest.raises(lp.DTypeError, match="a path or a Pillow image"):
        open_photo(COLOURS)
