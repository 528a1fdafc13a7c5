"""What people really pack reads like clean data, and what cannot be read costs only itself."""

import base64
import bz2
import codecs
import gzip
import io
import json
import lzma
import math
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from flamingo_data.errors import NoUsableDataError, ShardError
from tests.support.checksums import noise_shards, read_epoch, read_keys, state_after
from tests.support.passes import read_pass
from tests.support.shards import b64, document, encode, jpeg, large_jpeg, level_at, picture, tar_bytes


@pytest.fixture
def read(tmp_path):
    def read_shards(*shards, **options):
        for number, shard in enumerate(shards):
            (tmp_path / f"{number}.tar").write_bytes(shard if isinstance(shard, bytes) else tar_bytes(shard))
        return read_pass([tmp_path / f"{number}.tar" for number in range(len(shards))], **options)

    return read_shards


def pair(key, caption="plain", image=None, suffixes=("jpg", "txt")):
    return [(f"{key}.{suffixes[0]}", jpeg() if image is None else image), (f"{key}.{suffixes[1]}", caption)]


def amid_pairs(members):
    return [*pair("a", "before"), *members, *pair("z", "after")]


def assert_clean(result, captions):
    assert (result.captions, result.stats["skipped"], result.stats["shard_errors"]) == (captions, {}, {})


# Archives


@pytest.mark.parametrize(
    "key", ["./{}", "/abs/{}", "{}/item", "www.site.org/2.0/{}", "ä 猫/{}", "x" * 300 + "{}", "same"]
)
def test_any_way_of_naming_samples(read, key):
    assert_clean(read([member for n in "123" for member in pair(key.format(n), n)]), ["1", "2", "3"])


@pytest.mark.parametrize("suffixes", [("JPG", "Txt"), ("jpeg", "txt"), ("png", "txt"), ("webp", "txt")])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_an_images_bytes_say_what_it_is(read, suffixes, kind):
    result = read(pair("0", image=encode(picture(90), kind), suffixes=suffixes))
    assert result.levels == [[pytest.approx(90, abs=3)]]


@pytest.mark.parametrize(
    "litter",
    ["d/._1.txt", "._1.txt", "d/.DS_Store", "__MACOSX/d/1.txt", "d/Thumbs.db", "d/desktop.ini", "LICENSE", "d/v1.0/"],
)
def test_what_desktops_leave_behind_is_passed_over(read, litter):
    image, caption = pair("d/1")
    assert_clean(read([image, (litter, b"" if litter.endswith("/") else b"\0\5\26\7"), caption]), ["plain"])


def test_names_that_are_not_utf8(read):
    members = [*pair("caf\udce9", "1"), *pair("caf\udce8", "2")]
    assert_clean(read(tar_bytes(members, tarfile.GNU_FORMAT)), ["1", "2"])


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_is_never_followed_and_its_sample_is_counted(read, kind):
    link = tarfile.TarInfo("b.jpg")
    link.type, link.linkname = kind, "a.jpg"
    result = read(tar_bytes(pair("a")) + link.tobuf() + tar_bytes([("b.txt", "linked")]))
    assert (result.captions, result.stats["skipped"]) == (["plain"], {"unsupported_member": 1})


def test_a_sample_is_not_delivered_without_its_linked_member(read):
    link = tarfile.TarInfo("b.json")
    link.type, link.linkname = tarfile.LNKTYPE, "a.json"
    result = read(tar_bytes(pair("a")) + link.tobuf() + tar_bytes(pair("b")))
    assert (result.captions, result.stats["skipped"]) == (["plain"], {"unsupported_member": 1})
    assert "--hard-dereference" in result.stats["skipped_examples"]["unsupported_member"][0]["detail"]


def test_members_that_lie_apart_are_explained(read):
    with pytest.raises(NoUsableDataError, match=r"unsorted shards: 1.*0\.tar.*--sort=name"):
        read(sorted(pair("1") + pair("2"), key=lambda member: member[0][::-1]))


def test_suffixes_of_another_convention_are_shown(read):
    with pytest.raises(NoUsableDataError, match=r"(?s)\.front\.jpg, \.en\.txt.*'members' option"):
        read(pair("1", suffixes=("front.jpg", "en.txt")))


def zipped(data):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("0.txt", data)
    return out.getvalue()


@pytest.mark.parametrize(
    ("shard", "reason", "advice"),
    [
        (b"", "empty", "zero bytes"),
        (tar_bytes([]), "empty", "no samples"),
        (tar_bytes([("README", "text")]), "empty", "KEY.SUFFIX"),
        (b"\n<html>Access denied</html>" * 40, "damaged", "failed download"),
        (b"version https://git-lfs.github.com/spec/v1\n", "damaged", "git lfs pull"),
        (zipped("text"), "damaged", "zip file"),
        (bz2.compress(tar_bytes(pair("0"))), "damaged", "pipe:bzip2"),
        (lzma.compress(tar_bytes(pair("0"))), "damaged", "pipe:xz"),
        (jpeg(), "damaged", "not a tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_shard_is_counted_and_explained(read, caplog, shard, reason, advice):
    result = read(shard, pair("1"))
    assert (result.captions, result.stats["shard_errors"]) == (["plain"], {reason: 1})
    assert advice in result.detail(reason)
    assert f"0.tar is {reason}" in caplog.text
    with pytest.raises(ShardError, match=advice):
        read(shard, on_shard_error="raise")


@pytest.mark.parametrize(
    "rest",
    [b"", b"garbage " * 100, bytes(5 << 20), tar_bytes(pair("3"))[:100], tar_bytes(pair("3"))[:900]],
    ids=["nothing", "garbage", "preallocated", "half a header", "half an image"],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_samples_before_damage_are_kept(read, rest, pack):
    whole = tar_bytes(pair("1", "one") + pair("2", "two")).rstrip(b"\0")
    result = read(pack(whole + bytes(-len(whole) % 512) + rest))
    assert (result.captions, result.stats["shard_errors"]) == (["one", "two"], {"damaged": 1})


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-3], lambda data: data[:-8] + bytes(8), lambda data: data + b"junk"]
)
def test_a_fault_at_the_end_of_gzip_data_is_reported_and_loses_nothing(read, spoil):
    result = read(spoil(gzip.compress(tar_bytes(amid_pairs([])))))
    assert (result.captions, result.stats["shard_errors"]) == (["before", "after"], {"damaged": 1})
    assert "gzip" in result.detail("damaged")


def test_resume_is_exact_in_corrupt_gzip_data(tmp_path):
    noise_shards(tmp_path, [60], member_bytes=3000)
    shard = tmp_path / "000.tar"
    shard.write_bytes(gzip.compress(shard.read_bytes()[: 50 * 4608])[:-8] + b"not its sum")
    keys, _ = read_keys(shard)
    assert len(keys) == 50
    options = {"batch_size": 1, "batches_per_epoch": 60, "window_samples": 16}
    expected, _ = read_epoch(shard, **options)
    for steps in (20, 40, 49):
        assert read_epoch(shard, state_after(steps, shard, **options), **options)[0] == expected[steps:]


# Images

PLAIN = picture(100, (32, 32), noise=0)
GREY = PLAIN.convert("L")


@pytest.mark.parametrize(
    "data",
    [
        encode(PLAIN.convert("CMYK")),
        encode(GREY),
        encode(PLAIN, progressive=True),
        encode(PLAIN, subsampling=0) + b"trailing bytes",
        encode(PLAIN, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        encode(PLAIN, "MPO", save_all=True, append_images=[picture(0)]),
        encode(PLAIN, "GIF", save_all=True, append_images=[picture(0, PLAIN.size)]),
        encode(PLAIN.quantize(), "PNG"),
        encode(PLAIN.convert("RGBA"), "PNG"),
        encode(GREY.convert("LA"), "PNG"),
        encode(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG"),
    ],
    ids=[
        "cmyk",
        "grey",
        "progressive",
        "trailer",
        "broken-exif",
        "stereo",
        "animated",
        "palette",
        "rgba",
        "grey-alpha",
        "16-bit",
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_kind_of_image_gives_the_same_pixels(read, data):
    odd, plain = read(pair("0", image=data) + pair("1", image=encode(PLAIN, "PNG"))).images
    assert (odd.int() - plain.int()).abs().max() <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (6, "ROTATE_90"), (8, "ROTATE_270")])
def test_a_cameras_rotation_is_undone(read, kind, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(PLAIN.transpose(Image.Transpose[stored]), kind, exif=exif, quality=100)
    turned, plain = read(pair("0", image=data) + pair("1", image=encode(PLAIN, "PNG"))).images
    assert (turned.int() - plain.int()).abs().max() <= 3


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_transparent_parts_are_white(read, mode, options):
    assert read(pair("0", image=encode(Image.new(mode, (9, 9)), "PNG", **options))).levels == [[255]]


@pytest.mark.parametrize("size", [(1, 1), (1, 400), (2000, 5)])
def test_tiny_and_thin_images(read, size):
    assert read(pair("0", image=encode(Image.new("L", size, 70)))).levels == [[pytest.approx(70, abs=1)]]


# Captions


@pytest.mark.parametrize(
    ("members", "reason", "is_logged"),
    [
        (pair("m", image=jpeg()[:900]), "corrupt_image", True),
        (pair("m", image=encode(picture(), "PNG")[:900]), "corrupt_image", True),
        (pair("m", image=b"<html>Gone</html>"), "corrupt_image", True),
        (pair("m", image=b""), "corrupt_image", True),
        (pair("m", "café".encode("cp1252")), "text_not_utf8", True),
        (pair("m", "cat".encode("utf-16-le")), "text_not_utf8", True),
        (pair("m", ""), "empty_caption", False),
        (pair("m", codecs.BOM_UTF8 + b" \r\n"), "empty_caption", False),
        (pair("m", "<image>"), "empty_caption", False),
        (pair("m")[:1], "no_caption", False),
        (pair("m")[1:], "no_image", False),
    ],
)
def test_an_unusable_pair_costs_only_itself(read, caplog, members, reason, is_logged):
    result = read(amid_pairs(members))
    assert (result.captions, result.stats["skipped"]) == (["before", "after"], {reason: 1})
    assert result.stats["skipped_examples"][reason][0]["key"] == "m"
    assert ("'m' of shard" in caplog.text) == is_logged


def test_members_that_the_task_does_not_use_may_be_anything(read):
    assert_clean(read([("0.json", b"{"), *pair("0"), ("0.npy", b"")]), ["plain"])


ENCODINGS = [
    ("utf-8", ""),
    ("utf-8", "\ufeff"),
    ("utf-16-le", "\ufeff"),
    ("utf-16-be", "\ufeff"),
    ("utf-32-le", "\ufeff"),
]


def saved(text, encoding, mark, newline):
    return (mark + text.replace("\n", newline)).encode(encoding)


@pytest.mark.parametrize(("encoding", "mark"), ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_caption_however_it_was_saved(read, encoding, mark, newline):
    assert_clean(read(pair("0", saved("Café 🚀\nau lait\n", encoding, mark, newline))), ["Café 🚀\nau lait"])


@pytest.mark.parametrize(
    "caption", ["<image>a cat", "a cat<|endofchunk|>", "a <PAD>cat<|endoftext|>", "a <im<image>age>cat"]
)
def test_markers_in_a_caption_are_removed(read, caption):
    assert_clean(read(pair("0", caption)), ["a cat"])


# Documents

TEXT = "A.<image>B.<|endofchunk|><image>C.<|endofchunk|>"


def with_payloads(*payloads, matches=(1, 2)):
    return document(matches=matches, image_info=[{} if item is None else {"image_base64": item} for item in payloads])


def read_document(read, value):
    """Between two plain documents, which must not suffer."""
    result = read([("a.json", document()), ("m.json", value), ("z.json", document())], task="mmc4")
    assert (result.texts[0], result.texts[-1]) == (TEXT, TEXT)
    return result


def assert_reads_like_plain(read, value):
    result = read_document(read, value)
    assert result.texts == [TEXT] * 3
    assert torch.equal(result.images[1], result.images[0])
    assert result.levels[1] == pytest.approx([level_at(1), level_at(2)], abs=2)
    return result


@pytest.mark.parametrize(("encoding", "mark"), ENCODINGS)
def test_a_document_however_it_was_saved(read, encoding, mark):
    text = json.dumps(document(title="Café 🚀"), indent="\t", separators=(" ,", " : "), ensure_ascii=False)
    assert_reads_like_plain(read, saved(f"{text}\n", encoding, mark, "\r\n"))


@pytest.mark.parametrize("escape", [("/", "\\/"), ("+", "\\u002B"), ("image_base64", "image\\u005fbase64")])
def test_json_with_needless_escapes(read, escape):
    assert_reads_like_plain(read, json.dumps(document()).replace(*escape))


@pytest.mark.parametrize(
    "spell",
    [
        lambda data: f"data:image/jpeg;base64,{b64(data)}",
        lambda data: base64.encodebytes(data).decode(),
        lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
        lambda data: base64.encodebytes(data).decode().replace("\n", " "),
        lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    ],
    ids=["data URI", "lines", "Windows lines", "spaces", "URL-safe"],
)
def test_any_spelling_of_base64(read, spell):
    assert_reads_like_plain(read, with_payloads(*(spell(large_jpeg(level_at(at))) for at in (1, 2))))


def test_fields_that_the_task_does_not_use_may_be_anything(read):
    assert_reads_like_plain(read, document(score=math.nan, title='\ud83d "image_base64": "x"', big=10**30))


def test_images_follow_the_text_and_not_their_list(read):
    assert_reads_like_plain(read, document(matches=(2, 1)))


@pytest.mark.parametrize(
    ("payload", "notes"),
    [
        (None, {}),
        ("", {}),
        (7, {}),
        (b64(jpeg()), {}),
        (b64(large_jpeg()[:11_500]), {"corrupt_image": 1}),
        (b64(large_jpeg())[:15_001], {"corrupt_image": 1}),
        ("é" * 20_000, {"corrupt_image": 1}),
    ],
    ids=["absent", "empty", "number", "small", "cut", "cut base64", "no base64"],
)
def test_a_document_goes_on_without_an_unusable_image(read, payload, notes):
    good = [b64(large_jpeg(level_at(at))) for at in (1, 2)]
    assert assert_reads_like_plain(read, with_payloads(payload, *good, matches=(0, 1, 2))).stats["notes"] == notes


def test_a_chat_record_among_documents(read):
    images = {f"_!_IMAGE{3 - at}_!_": {"base64_image": b64(large_jpeg(level_at(at)))} for at in (2, 1)}
    assert_reads_like_plain(
        read, {"is_gpt": True, "example": "A. _!_IMAGE2_!_ B. _!_IMAGE1_!_ C.", "image_map": images}
    )


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"", "malformed_json"),
        (json.dumps(document())[:5000], "malformed_json"),
        (json.dumps(document(title="é"), ensure_ascii=False).encode("cp1252"), "text_not_utf8"),
        ([document()], "malformed_document"),
        ({"caption": "another kind of record"}, "malformed_document"),
        (document(text_list=["A.", None, "C."]), "malformed_document"),
        ({"is_gpt": True, "example": "no map"}, "malformed_document"),
        (document(["A.", "half an emoji \ud83d", "C."]), "invalid_text"),
        (document(text_list=[]), "no_text"),
        (with_payloads(None, None), "no_images"),
        (with_payloads(*[b64(bytes(12_000))] * 2), "corrupt_image"),
        (document(similarity_matrix=[[0.1] * 3] * 2), "low_similarity"),
        (document(similarity_matrix=None), "bad_matrix"),
        (document(similarity_matrix=[[0.3] * 2] * 3), "bad_matrix"),
        (document(similarity_matrix=[[0.3] * 3, [0.3]]), "bad_matrix"),
        (document(similarity_matrix=[[0.3] * 3, [0.3, None, math.inf]]), "bad_matrix"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_an_unusable_document_costs_only_itself(read, value, reason):
    result = read_document(read, value)
    assert (len(result.texts), result.stats["skipped"]) == (2, {reason: 1})
