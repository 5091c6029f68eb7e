import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from chanattn_mini.data import decode, load_images

COLOUR = (200, 100, 50)


def load_one(toy, data, name="a.JPEG", size=8):
    toy.write(f"cat/{name}", data)
    return load_images(toy.root, size=size)[0][0].astype(int)


@pytest.mark.parametrize(
    ("mode", "fill", "format", "expected"),
    [
        ("RGB", COLOUR, "PNG", COLOUR),
        ("RGB", COLOUR, "BMP", COLOUR),
        ("L", 90, "JPEG", 90),
        ("1", 1, "PNG", 255),
        ("I;16", 90 * 257, "PNG", 90),
        ("CMYK", (55, 155, 205, 0), "JPEG", COLOUR),
        ("P", COLOUR, "GIF", COLOUR),
        ("RGBA", (*COLOUR, 255), "PNG", COLOUR),
        ("RGBA", (*COLOUR, 0), "PNG", 255),
        ("LA", (0, 128), "PNG", 127),
    ],
)
def test_every_mode_becomes_rgb_whatever_the_suffix(toy, mode, fill, format, expected):
    image = load_one(toy, toy.encode(Image.new(mode, (20, 13), fill), format))
    assert np.abs(image - expected).max() <= 2


def test_a_transparent_palette_entry_is_white(toy):
    data = toy.encode(Image.new("P", (8, 8), COLOUR), transparency=0)
    assert (load_one(toy, data) == 255).all()


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_the_shorter_side_is_resized_and_the_centre_cropped(toy, axes):
    wide = np.random.default_rng(0).integers(256, size=(16, 48, 3), dtype=np.uint8)
    small = np.asarray(Image.fromarray(wide).resize((24, 8), Image.Resampling.BICUBIC))
    data = toy.encode(wide.transpose(axes))
    assert (load_one(toy, data, size=16).transpose(axes) == wide[:, 16:32]).all()
    assert np.abs(load_one(toy, data).transpose(axes) - small[:, 8:16]).max() <= 2


def test_exif_orientation_is_applied(toy):
    exif = Image.Exif()
    exif[0x0112] = 6  # show it turned clockwise
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, :16] = 255
    image = load_one(toy, toy.encode(stored, "JPEG", exif=exif))
    assert image[:3].min() > 240 and image[5:].max() < 15


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_truncated_image_is_named(toy, format):
    data = toy.encode(np.tile(toy.images.reshape(24, 32, 3), (2, 2, 1)), format)
    with pytest.raises(ValueError, match=r"(?i)cat/a\.JPEG: .*truncated"):
        load_one(toy, data[: len(data) // 2])


@pytest.mark.parametrize(("data", "cause"), [(b"", "is empty"), (b"<html>", "none of JPEG")])
def test_a_file_that_is_no_image_is_named(toy, data, cause):
    with pytest.raises(ValueError, match=f"cat/a.JPEG: .*{cause}"):
        load_one(toy, data)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(toy, side):
    data = toy.encode(toy.images[0])
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(ValueError, match="a.JPEG is too large: the limit is 80,000,000 pixels"):
        load_one(toy, data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_many_small_batches_keep_the_order(toy, monkeypatch):
    monkeypatch.setattr(decode, "BATCH_IMAGES", 1)
    toy.check(load_images(toy.cache_pickles(), size=8))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(toy, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = toy.encode(toy.images[0], exif=exif)
    assert (load_one(toy, data) == ImageOps.exif_transpose(Image.open(io.BytesIO(data)))).all()


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_broken_exif_block_costs_no_pixels(toy, format):
    exif, random = Image.Exif(), np.random.default_rng(0)
    exif.update({0x010F: "Canon", 0x0112: 6, 0x011A: 72.0, 0x0128: 2})
    whole, image = exif.tobytes(), Image.new("RGB", (8, 8), COLOUR)
    one_letter = whole.replace(b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02")  # as the resolution
    blocks = [np.frombuffer(whole, np.uint8).copy() for _ in range(300)]
    for block in blocks:
        block[random.integers(6, len(whole), 3)] = random.choice([0, 1, 2, 7, 255], 3)
    for block in (one_letter, whole[:20], *map(bytes, blocks)):
        pixels = decode.decode(toy.encode(image, format, exif=block), 8, "a")
        assert np.abs(pixels.astype(int) - COLOUR).max() <= 2


def test_avif(toy):
    data = toy.encode(Image.new("RGB", (20, 13), COLOUR), "AVIF")
    assert np.abs(load_one(toy, data, "a.avif") - COLOUR).max() <= 3


def test_sixteen_bits_never_turn_black_in_silence(toy):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    parts = header, b"IDAT" + zlib.compress(b"\0" + struct.pack(">3H", *COLOUR)), b"IEND"
    colour = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))
    for data in (colour, toy.encode(Image.new("I;16", (8, 8), 200))):
        with pytest.raises(ValueError, match="a.JPEG: .*16 bits.*black"):
            load_one(toy, data)
    with pytest.warns(UserWarning, match="nearly black"):
        assert (load_one(toy, toy.encode(Image.new("I;16", (8, 8), 4000))) == 15).all()
    with pytest.raises(ValueError, match="range is unknown"):
        load_one(toy, toy.encode(Image.new("I", (8, 8), -1000), "TIFF"))
