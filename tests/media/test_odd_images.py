"""Deep pixels, odd metadata and huge sizes give the picture that a viewer shows."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media import image_file
from flamingo_data.media.decoding import count_pages, decode_image, decode_reduced, image_size, plain_jpeg_size
from flamingo_data.media.notes import Noting
from tests.support.shards import encode, picture

RAMP = np.tile(np.linspace(0, 1, 64), (8, 1))
PHOTO = picture(size=(48, 40), noise=0)


def pixels_of(data, **options):
    decoded = decode_image(data, Limits(), **options).pixels
    assert image_size(data, Limits(), **options) == decoded.shape[:2]
    return decoded.astype(int)


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def raw_png(rows, width, bits, colour_type, extra=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, len(rows), bits, colour_type, 0, 0, 0))
    lines = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + extra + chunk(b"IDAT", lines) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("kind", "dtype", "low", "high"),
    [
        *(("TIFF", np.float32, *ends) for ends in [(0, 1), (0, 255), (0, 65535), (-1, 1), (0, 10), (0, 1e-3)]),
        *(("TIFF", np.int32, *ends) for ends in [(0, 255), (0, 65535), (0, 2**31 - 1), (-1024, 3071), (0, 2**20 - 1)]),
        *((kind, np.uint16, 0, high) for kind in ("PNG", "TIFF") for high in (255, 1023, 4095, 65535)),
        ("TIFF", ">u2", 0, 65535),
    ],
)
def test_a_ramp_of_any_depth_runs_from_black_to_white(kind, dtype, low, high):
    values = (low + RAMP * (high - low)).astype(dtype)
    assert np.abs(pixels_of(encode(Image.fromarray(values), kind))[..., 0] - RAMP * 255).max() <= 1.5


@pytest.mark.parametrize(
    ("values", "brightest"),
    [
        ((RAMP * 0.4).astype(np.float32), 102),
        ((RAMP * 1.03).astype(np.float32), 255),
        ((RAMP * 100).astype(np.int32), 100),
        ((RAMP * 10).astype(np.uint16) * 257, 10),
        ((RAMP * 16000).astype(np.uint16), 62),
        (np.zeros((8, 8), np.float32), 0),
    ],
)
def test_a_dark_image_stays_dark(values, brightest):
    assert pixels_of(encode(Image.fromarray(values), "TIFF")).max() == brightest


def notes_of(data):
    with Noting(notes := []):
        pixels_of(data), pixels_of(data)
    return notes


@pytest.mark.parametrize("brightest", [200, 1000, 4000, 8000, 65535])
@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("kind", ["PNG", "TIFF", "packed TIFF", "packed planes"])
def test_colour_in_16_bits_is_as_dark_as_its_format_says(kind, channels, brightest):
    values = (RAMP[..., None] * [brightest, brightest / 2, 0, 0] + [0, 0, 0, 65535]).astype(">u2")[..., :channels]
    if kind == "PNG":
        data = raw_png([row.tobytes() for row in values], 64, 16, 2 if channels == 3 else 6)
    else:
        data = raw_tiff(values, "packed" in kind, "planes" in kind, {338: [2]} if channels == 4 else {})
    assert np.abs(pixels_of(data) - values[..., :3] / 257).max() <= 1
    assert notes_of(data) == []


DIM = (RAMP * 1000).astype(">u2")


@pytest.mark.parametrize(
    ("make", "brightest", "is_guessed"),
    [
        (lambda: raw_png(DIM, 64, 16, 0), 250, True),
        (lambda: raw_png(DIM, 64, 16, 0, chunk(b"gAMA", struct.pack(">I", 45455))), 3, False),
        (lambda: raw_png(DIM, 64, 16, 0, chunk(b"sRGB", b"\0")), 3, False),
        (lambda: raw_png(np.dstack([DIM, 0 * DIM + 65535]).astype(">u2"), 64, 16, 4), 250, True),
        (lambda: raw_png(np.dstack([DIM, 0 * DIM + 65535]).astype(">u2"), 64, 16, 4, chunk(b"sRGB", b"\0")), 3, False),
        (lambda: raw_png((DIM * 60).astype(">u2"), 64, 16, 0), 234, False),
        (lambda: raw_tiff(DIM[..., None], False), 250, True),
        (lambda: raw_tiff(DIM[..., None], False, more={281: [4095]}), 62, False),
        (lambda: raw_tiff(DIM[..., None], False, more={281: [65535]}), 3, False),
        (lambda: raw_tiff(DIM[..., None], False, more={281: [255]}), 250, True),
        (lambda: encode(Image.fromarray(DIM.astype(np.uint16)), "TIFF", icc_profile=b"a profile"), 3, False),
        (lambda: raw_tiff(np.dstack([DIM] * 3).astype("u2"), False, more={281: [1000] * 3}), 3, False),
        (lambda: raw_tiff(np.dstack([DIM] * 3).astype("u2"), False, more={281: [255] * 3}), 3, False),
        (lambda: raw_tiff(DIM[..., None].astype("f4"), False), 249, True),
    ],
)
def test_a_stated_white_is_used_and_a_guess_is_counted_once(make, brightest, is_guessed):
    assert (pixels_of(make()).max(), notes_of(make())) == (brightest, ["range_guessed"] * is_guessed)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_gives_its_first_frame_and_is_counted(kind):
    first, second = (Image.new("RGB", (16, 16), (level,) * 3) for level in (40, 200))
    data = encode(first, kind, save_all=True, append_images=[second])
    assert np.abs(pixels_of(data) - 40).max() <= 2
    assert (notes_of(data), notes_of(encode(first, kind))) == (["first_frame_only"], [])


@pytest.mark.parametrize(
    ("white", "opaque", "colour_type", "colours"),
    [(255, 255, 4, 1), (4095, 4095, 4, 1), (4095, 65535, 4, 1), (65535, 65535, 4, 1), (65535, 65535, 6, 3)],
)
def test_opacity_in_16_bits(white, opaque, colour_type, colours):
    opacity = np.linspace(0, 1, 8)[:, None] + 0 * RAMP
    values = np.dstack([RAMP * white] * colours + [opacity * opaque]).astype(">u2")
    data = raw_png([row.tobytes() for row in values], 64, 16, colour_type)
    assert np.abs(pixels_of(data)[..., 0] - 255 * (RAMP * opacity + 1 - opacity)).max() <= 2.5


@pytest.mark.parametrize(("hole", "options"), [(np.nan, {}), (-3.4e38, {}), (-9999, {"tiffinfo": {42113: "-9999"}})])
def test_pixels_without_a_value_are_white_and_leave_the_range_alone(hole, options):
    values = np.array([[hole, 0, 0.4]], np.float32)
    assert pixels_of(encode(Image.fromarray(values), "TIFF", **options))[0, :, 0].tolist() == [255, 0, 102]
    with pytest.raises(BadSample, match="none of its pixels"):
        pixels_of(encode(Image.fromarray(values[:, :1]), "TIFF", **options))


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "key", "other"),
    [
        (1, 0, [0b01000000], [0], 255),
        (2, 0, [0b01100000], [1], 170),
        (4, 0, [0x35], [3], 85),
        (8, 0, [7, 90], [7], 90),
        (16, 0, [64, 0, 64, 1], [0x4000], 64),
        (16, 2, [64, 0] * 3 + [64, 1] * 3, [0x4000] * 3, 64),
    ],
)
def test_a_transparent_colour_of_any_depth_is_white(bits, colour_type, row, key, other):
    data = raw_png([row], 2, bits, colour_type, chunk(b"tRNS", struct.pack(f">{len(key)}H", *key)))
    assert pixels_of(data)[0].tolist() == [[255] * 3, [other] * 3]


def exif(*entries, order="<"):
    packed = [struct.pack(f"{order}HHI4s", *entry) for entry in entries]
    head = b"II*\0" if order == "<" else b"MM\0*"
    return b"Exif\0\0" + head + struct.pack(f"{order}IH", 8, len(packed)) + b"".join(packed) + bytes(4)


TURN = (0x0112, 3, 1, b"\6\0\0\0")
STORED = PHOTO.transpose(Image.Transpose.ROTATE_90)
XMP = "<x tiff:Orientation='6'/>"


def assert_upright(data):
    assert np.abs(pixels_of(data) - np.asarray(PHOTO)).max() <= 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "block",
    [
        exif(TURN, (0x011A, 2, 3, b"72\0\0")),
        exif((0x010F, 2, 40, b"\xff\xff\0\0"), TURN),
        exif(TURN, (0x8769, 4, 1, b"\xff\xff\xff\0")),
        exif((0x0112, 4, 1, b"\0\0\0\6"), order=">"),
        exif((0x0112, 2, 2, b"6\0\0\0")),
        exif(TURN, TURN)[:-10],
    ],
    ids=["mistyped neighbour", "lost neighbour", "lost directory", "long", "text", "cut"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rotation_survives_odd_exif(kind, block):
    assert_upright(encode(STORED, kind, exif=block, quality=100))


@pytest.mark.parametrize("before", [b"\xff\xdb", b"\xff\xda"], ids=["first", "after the frame header"])
@pytest.mark.parametrize("content", [exif(TURN), b"http://ns.adobe.com/xap/1.0/\0" + XMP.encode()], ids=["EXIF", "XMP"])
def test_a_jpeg_that_needs_a_turn_is_never_plain(before, content):
    segment = b"\xff\xe1" + struct.pack(">H", len(content) + 2) + content
    data = encode(STORED, quality=100).replace(before, segment + before, 1)
    assert plain_jpeg_size(data, Limits()) is None
    assert_upright(data)


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    "turn",
    [
        chunk(b"eXIf", exif(TURN)[6:]),
        chunk(
            b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n32\n" + exif(TURN).hex("\n", 9).encode())
        ),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 1_200_000 + XMP.encode())),
    ],
    ids=["EXIF", "ImageMagick", "large XMP"],
)
def test_a_pngs_rotation_beside_large_and_faulty_metadata(before, turn):
    notes = PngInfo()
    notes.add_text("workflow", "x" * 1_200_000, zip=True)
    data = encode(STORED, "PNG", icc_profile=bytes(1_200_000), pnginfo=notes)
    place, bad_checksum = data.index(before) - 4, chunk(b"pHYs", b"\1")[:-1] + b"?"
    assert_upright(data[:place] + bad_checksum + turn + data[place:])


def raw_tiff(values, packed, planar=False, more=()):
    """Of (H, W, channels), in their own type and byte order."""
    (height, width, channels), order = values.shape, ">" if values.dtype.byteorder == ">" else "<"
    strips = [plane.tobytes() for plane in (values.transpose(2, 0, 1) if planar else [values])]
    strips = [zlib.compress(strip) for strip in strips] if packed else strips
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * channels, 259: [8 if packed else 1]}
    tags.update({262: [1 if channels == 1 else 2], 277: [channels], 279: list(map(len, strips)), 284: [1 + planar]})
    tags.update({273: np.cumsum([8, *tags[279][:-1]]), 339: ["uif".index(values.dtype.kind) + 1] * channels})
    body, entries = b"".join(strips), []
    for tag, numbers in sorted({**tags, **dict(more)}.items()):
        field = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(field) > 4:
            field, body = struct.pack(f"{order}I", 8 + len(body)), body + field
        entries.append((tag, 3, len(numbers), field))
    header = exif(*entries, order=order)[6:]
    return header[:4] + struct.pack(f"{order}I", 8 + len(body)) + body + header[8:]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("f2", 0, 1), ("f4", 0, 1), ("f8", 0, 1), ("i1", -128, 127), ("i2", 0, 4095), ("i4", 0, 65535)],
)
def test_a_grey_tiff_of_any_type(packed, order, dtype, low, high):
    values = (low + RAMP[..., None] * (high - low)).astype(order + dtype)
    assert np.abs(pixels_of(raw_tiff(values, packed))[..., 0] - RAMP * 255).max() <= 1.5


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize(("packed", "planar"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("channels", [3, 4])
def test_a_colour_tiff_in_16_bits(order, white, packed, planar, channels):
    values = np.dstack([RAMP, RAMP / 2, 0 * RAMP, 1 + 0 * RAMP])[..., :channels] * white
    alpha = {338: [2]} if channels == 4 else {}
    data = raw_tiff(values.astype(order + "u2"), packed, planar, {281: [white] * channels, **alpha})
    assert np.abs(pixels_of(data) - RAMP[..., None] * [255, 127.5, 0]).max() <= 1.5


@pytest.mark.parametrize(
    ("dtype", "planar", "words"),
    [("f4", False, "3-channel TIFF of 32-bit floats"), ("u2", True, "16-bit unsigned integers in separate planes")],
)
def test_a_sound_tiff_that_cannot_be_read_is_named_for_what_it_is(dtype, planar, words):
    with pytest.raises(BadSample, match=words) as caught:
        pixels_of(raw_tiff(np.dstack([RAMP * 255] * 3).astype(dtype), True, planar, {281: [255] * 3}))
    assert caught.value.reason == "unsupported_pixels"


def test_the_pages_of_a_tiff():
    data = encode(Image.new("L", (4, 2), 10), "TIFF", save_all=True, append_images=[Image.new("L", (3, 5), 90)])
    assert count_pages(data) == 2
    assert np.array_equal(pixels_of(data, page=1), np.full((5, 3, 3), 90))
    for file, page in ((data, 2), (encode(PHOTO), 1)):
        with pytest.raises(BadSample, match=f"no page {page}"):
            pixels_of(file, page=page)


@pytest.fixture
def all_are_giants(monkeypatch):
    for name, pixels in (("_LARGE_PIXELS", 0), ("_GIANT_PIXELS", 0), ("_STRIP_PIXELS", 700)):
        monkeypatch.setattr(image_file, name, pixels)


def turned(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_strips_give_the_pixels_of_the_whole(request, kind, mode):
    image = picture(size=(51, 43), noise=100).convert(mode)
    if "A" in mode:
        image.putalpha(picture(size=image.size, seed=1, noise=100).convert("L"))
    options = {"transparency": image.getpixel((0, 0))} if mode in ("P", "L") else {}
    files = [encode(image, kind, exif=turned(orientation), **options) for orientation in range(1, 9)]
    whole = [pixels_of(data) for data in files]
    request.getfixturevalue("all_are_giants")
    assert all(np.array_equal(pixels_of(data), expected) for data, expected in zip(files, whole))


def test_a_cut_png_is_corrupt_in_strips_too(all_are_giants):
    with pytest.raises(BadSample, match="truncated"):
        pixels_of(encode(picture(), "PNG")[:-900])


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_giant_is_shrunk_as_it_is_read_and_resizes_to_the_same(all_are_giants, orientation):
    image = picture(size=(23, 17), noise=128).resize((701, 523), Image.Resampling.NEAREST)
    data = encode(image, "PNG", exif=turned(orientation), compress_level=1)
    image.getexif()[0x0112] = orientation
    image = ImageOps.exif_transpose(image)
    pixels, height, width = decode_reduced(data, Limits(), 16)
    assert ((width, height), min(pixels.shape[:2])) == (image.size, 128)
    ours, exact = (np.asarray(each.resize((16, 16)), int) for each in (Image.fromarray(pixels), image))
    assert np.abs(ours - exact).max() <= 2
