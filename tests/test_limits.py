"""Input past a limit is refused in bounded memory, by name, and passes once the limit is raised."""

import gzip
import json
import struct
import tarfile
import tracemalloc
import zlib
from contextlib import contextmanager

import pytest
from PIL import Image

from flamingo_data import get_data
from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError, NoUsableDataError
from tests.support.checksums import checksum_loader, read_keys
from tests.support.flamingo import clip_processor, make_args
from tests.support.passes import read_pass, tokenizer
from tests.support.shards import b64, document, encode, jpeg, picture, tar_bytes, write_tar
from tests.support.streams import number_loader, number_shards

PLAIN = {"caption": [("z.jpg", jpeg(size=(8, 8))), ("z.txt", "plain")], "mmc4": [("z.json", document("AB", [0]))]}


@contextmanager
def within(megabytes):
    tokenizer()
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * MB
    finally:
        tracemalloc.stop()


def pair(image=None, caption="odd", key="a"):
    return [(f"{key}.jpg", image or jpeg()), (f"{key}.txt", caption)]


def nested(depth):
    return json.dumps(document())[:-1] + ', "extra": ' + "[" * depth + "]" * depth + "}"


@pytest.mark.parametrize(
    ("limit", "needed", "reason", "task", "members"),
    [
        ("member_bytes", 20_000, "member_too_large", "caption", [*pair(), ("a.bin", bytes(20_000))]),
        ("text_bytes", 1000, "text_too_large", "caption", pair(caption="a" * 1000)),
        ("pixels", 48 * 40, "image_too_large", "caption", pair()),
        ("pixels", 48 * 40, "image_too_large", "caption", pair(encode(picture(), "PNG"))),
        ("aspect_ratio", 600, "extreme_aspect_ratio", "caption", pair(jpeg(size=(1200, 2)))),
        ("aspect_ratio", 600, "extreme_aspect_ratio", "caption", pair(encode(picture(size=(1, 600)), "PNG"))),
        ("json_depth", 301, "json_too_deep", "mmc4", [("a.json", nested(300))]),
        ("json_values", 1020, "json_too_large", "mmc4", [("a.json", document(extra=[0] * 1000, text='\\",[{' * 999))]),
        ("matrix_cells", 6, "matrix_too_large", "mmc4", [("a.json", document())]),
    ],
)
def test_a_sample_at_a_limit_passes_and_one_past_it_is_counted(tmp_path, limit, needed, reason, task, members):
    shard = write_tar(tmp_path / "0.tar", members + PLAIN[task])
    assert len(read_pass(shard, task, limits={limit: needed}).texts) == 2
    refused = read_pass(shard, task, limits={limit: needed - 1})
    assert (len(refused.texts), refused.stats["skipped"]) == (1, {reason: 1})
    assert f"limit of {needed - 1:,}; raise limits.{limit}" in refused.detail(reason)


def test_a_documents_images_do_not_count_as_text(tmp_path):
    assert len(read_pass(write_tar(tmp_path / "0.tar", PLAIN["mmc4"]), "mmc4", limits={"text_bytes": 200}).texts) == 1


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def test_a_member_of_terabytes_is_stepped_over(tmp_path):
    with open(tmp_path / "0.tar", "wb") as file:
        file.write(header("a.bin", 1 << 40))
        file.seek(1 << 40, 1)
        file.write(tar_bytes([("z.txt", "after")]))
    with within(8):
        keys, stats = read_keys(tmp_path / "0.tar")
    (tmp_path / "0.tar").unlink()
    assert (keys, stats["skipped"]) == (["z"], {"member_too_large": 1})


@pytest.mark.parametrize("prefix", ["", "pipe:gzip -dc "])
def test_a_large_member_in_a_stream_is_never_held(tmp_path, prefix):
    parts = [gzip.compress(header("a.bin", 64 * MB)), gzip.compress(bytes(MB)) * 64]
    (tmp_path / "0.tgz").write_bytes(b"".join(parts) + gzip.compress(tar_bytes([("z.txt", "after")])))
    with within(8):
        keys, stats = read_keys(f"{prefix}{tmp_path}/0.tgz", limits={"member_bytes": 32 * MB})
    assert (keys, stats["skipped"]) == (["z"], {"member_too_large": 1})


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_size_that_a_header_only_claims_takes_no_memory(tmp_path, pack):
    (tmp_path / "0.tar").write_bytes(pack(tar_bytes([("a.txt", "before")]) + header("b.bin", 1000 * MB) + b"short"))
    with within(8):
        keys, stats = read_keys(tmp_path / "0.tar")
    assert (keys, stats["skipped"]) == (["a"], {"truncated_sample": 1})


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_huge_tar_header_is_refused(tmp_path, kind):
    (tmp_path / "0.tar").write_bytes(header("x", 4000 * MB, kind) + bytes(MB))
    with within(8), pytest.raises(NoUsableDataError, match=r"raise limits\.header_bytes"):
        read_keys(tmp_path / "0.tar")


def test_the_limit_on_tar_headers_can_be_raised(tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("k" * MB + ".txt", "long")])
    assert read_keys(shard, limits={"header_bytes": 2 * MB})[0] == ["k" * MB]


def test_endless_zeros_are_refused():
    with pytest.raises(NoUsableDataError, match="runs into zeros"):
        read_keys("pipe:cat /dev/zero")


def claiming(kind, side):
    """A small image whose header says that it is huge."""
    data = bytearray(encode(picture(), kind, **({"lossless": True} if kind == "WEBP" else {})))
    if kind == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    elif kind == "PNG":
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif kind == "WEBP":
        struct.pack_into("<I", data, 21, (side - 1) | (side - 1) << 14)
    else:
        struct.pack_into(*{"GIF": ("<HH", data, 6), "BMP": ("<II", data, 18)}[kind], side, side)
    return bytes(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
@pytest.mark.parametrize("side", [13_000, 16_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_from_its_header(tmp_path, kind, side):
    shard, pillows_limit = (
        write_tar(tmp_path / "0.tar", pair(claiming(kind, side)) + PLAIN["caption"]),
        Image.MAX_IMAGE_PIXELS,
    )
    with within(16):
        result = read_pass(shard)
    assert "limits.pixels" in result.detail("image_too_large")
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


def test_our_limit_on_pixels_takes_the_place_of_pillows(tmp_path, monkeypatch):
    members = [member for kind in ("PNG", "GIF", "BMP") for member in pair(encode(picture(), kind), key=kind)]
    members += pair(encode(picture().convert("CMYK")))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert len(read_pass(write_tar(tmp_path / "0.tar", members)).texts) == 4


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (nested(200_000), "json_too_deep"),
        ('{"a":' * 200_000, "json_too_deep"),
        ("[" + "[]," * 2_000_000 + "[]]", "json_too_large"),
        (document(text_list=[""] * 2000, image_info=document()["image_info"] + [{}] * 2000), "matrix_too_large"),
        (
            {"is_gpt": 1, "example": "_!_IMAGE1_!_" * 5000, "image_map": {"_!_IMAGE1_!_": {"base64_image": b64(b"x")}}},
            "corrupt_image",
        ),
    ],
    ids=["lists", "objects", "many values", "matrix", "broken images"],
)
def test_a_huge_document_is_refused(tmp_path, value, reason):
    shard = write_tar(tmp_path / "0.tar", [("a.json", value), *PLAIN["mmc4"]])
    with within(64):
        assert read_pass(shard, "mmc4").stats["skipped"] == {reason: 1}


@pytest.mark.parametrize(
    "pattern",
    [
        "{0..99999999999}",
        "{0..9999}/{0..9999}",
        "{a,{0..9999999}}",
        "{a..z}" * 9,
        "{a,b}" * 20_000,
        "{0..%s}" % ("9" * 5000),
    ],
    ids=lambda pattern: pattern[:20],
)
@pytest.mark.parametrize("prefix", ["/data/", "pipe:cat "])
def test_a_huge_pattern_is_refused_before_it_is_expanded(pattern, prefix):
    with within(8), pytest.raises(ConfigError, match=r"raise limits\.shards"):
        checksum_loader(f"{prefix}{pattern}.tar")


def test_the_limit_on_shards_counts_all_patterns_and_folders(tmp_path):
    number_shards(tmp_path, [1, 1, 1])
    for shards in (["a{1..2}.tar", "b{1..2}.tar"], ["a.tar", tmp_path]):
        checksum_loader(shards, limits={"shards": 4})
        with pytest.raises(ConfigError, match=r"4 shards, past the limit of 3; raise limits\.shards"):
            checksum_loader(shards, limits={"shards": 3})


def test_a_large_sizes_file_is_refused(tmp_path):
    (tmp_path / "sizes.json").write_text(json.dumps({f"{n:03d}.tar": 4 for n in range(100)}))
    shards = f"{tmp_path}/{{000..099}}.tar"
    assert len(checksum_loader(shards, batches_per_epoch=None)) == 100
    with pytest.raises(ConfigError, match=r"sizes\.json.*raise limits\.text_bytes"):
        checksum_loader(shards, batches_per_epoch=None, limits={"text_bytes": 1000})


@pytest.mark.parametrize(("limit", "first_bad"), [("skips_at_start", 0), ("skips_in_a_row", 1)])
def test_a_long_run_of_skips_is_an_error(tmp_path, limit, first_bad):
    shards = number_shards(tmp_path, [40], is_bad=lambda number: first_bad <= number < first_bad + 30)
    options = {"batch_size": 1, "window_samples": 1, "shuffle": "shards"}
    assert len(list(number_loader(shards, limits={limit: 31}, **options))) == 5
    with pytest.raises(NoUsableDataError, match=rf"(?s)30 samples in a row \(limits\.{limit}\).*bad: 30"):
        list(number_loader(shards, limits={limit: 30}, **options))


def test_a_long_run_of_missing_shards_is_an_error(tmp_path):
    with pytest.raises(NoUsableDataError, match=r"12 shards in a row \(limits\.shards_in_a_row\)"):
        list(number_loader(f"{tmp_path}/{{0..9999}}.tar", limits={"shards_in_a_row": 12}))


def test_get_data_takes_limits(captions):
    data = get_data(make_args(captions, data_limits={"pixels": 100}), clip_processor(), tokenizer(), "image_text")
    with pytest.raises(NoUsableDataError, match=r"raise limits\.pixels"):
        list(data.dataloader)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"pixel": 1}, "Did you mean 'pixels'"),
        ({"pixels": 0}, "limits.pixels must be at least 1"),
        ({"pixels": "many"}, "limits.pixels must be a whole number"),
        ({"retries": -1}, "limits.retries must be at least 0"),
        ({"stall_seconds": 0}, "limits.stall_seconds must be above 0"),
        (5, "limits must be a mapping"),
    ],
)
def test_a_wrong_limit_is_an_error(limits, message):
    with pytest.raises(ConfigError, match=message):
        checksum_loader("a.tar", limits=limits)


def test_the_manual_states_every_default(pytestconfig):
    page = (pytestconfig.rootpath / "docs/reference/bad-data.md").read_text()
    for name, default in vars(Limits()).items():
        assert f"| `{name}` | {f'{default // MB:,} MiB' if name.endswith('_bytes') else f'{default:,}'} |" in page
