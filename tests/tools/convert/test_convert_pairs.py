"""`convert pairs`: what comes out for a folder and for a table, and what is counted instead."""

import json
import os
import unicodedata

import pytest
from PIL import Image

from tests.support.commands import picture, put, read_samples, refusal, run, run_json, snapshot
from tests.support.shards import encode


def convert(source, *options, **expected):
    output = source.parent / "out"
    result = run_json(
        "convert", "pairs", "--input", source, "--output-dir", output, "--workers", 1, *options, **expected
    )
    return result, read_samples(output)


def test_a_folder_keeps_bytes_and_names(tmp_path):
    photos = tmp_path / "photos"
    files = {
        "cat.JPEG": picture(1),
        "cat.TXT": "\ufeff A cat\r\n",
        "cat.json": '{"width": 16}',
        "trip/v1.2.png": picture(2, "PNG"),
        "trip/v1.2.txt": "Café".encode("utf-16"),
        "really_webp.jpg": picture(3, "WEBP"),
        "really_webp.jpg.caption": "misnamed",
        "__old__/moving.gif": picture(4, "GIF"),
        "__old__/moving.txt": "a gif",
        "._cat.JPEG": "resource fork",
        ".git/x.jpg": picture(5),
    }
    for name, content in files.items():
        put(photos / name, content)
    result, samples = convert(photos)
    assert samples == {
        "cat": {"jpg": picture(1), "txt": b"A cat", "json": b'{"width": 16}'},
        "trip/v1%2E2": {"png": picture(2, "PNG"), "txt": "Café".encode()},
        "really_webp": {"webp": picture(3, "WEBP"), "txt": b"misnamed"},
        "%5F_old__/moving": {"png": picture(4, "GIF"), "txt": b"a gif"},
    }
    assert result["skipped"] == {}
    assert run_json("validate", tmp_path / "out")["samples"] == 4


def test_images_that_share_a_stem_get_keys_of_their_own(tmp_path):
    for name, content in {"a.jpg": picture(1), "a.png": picture(2, "PNG"), "a.txt": "both"}.items():
        put(tmp_path / "photos" / name, content)
    assert convert(tmp_path / "photos")[1] == {
        "a%2Ejpg": {"jpg": picture(1), "txt": b"both"},
        "a%2Epng": {"png": picture(2, "PNG"), "txt": b"both"},
    }


def test_everything_left_out_of_a_folder_is_counted(tmp_path):
    files = {
        "good": (picture(0), "fine"),
        "alone": (picture(1), None),
        "orphan": (None, "no image"),
        "blank": (picture(2), " \n"),
        "latin": (picture(3), "café".encode("cp1252")),
        "page": ("<html>404</html>", "not an image"),
        "zero": (b"", "empty image"),
    }
    for stem, contents in files.items():
        for extension, content in zip(("jpg", "txt"), contents):
            if content is not None:
                put(tmp_path / "photos" / f"{stem}.{extension}", content)
    os.mkfifo(tmp_path / "photos" / "pipe.jpg")
    put(tmp_path / "photos" / "pipe.txt", "must not block")
    result, samples = convert(tmp_path / "photos")
    assert list(samples) == ["good"]
    once = ["missing_caption", "empty_caption", "caption_not_utf8", "not_an_image", "empty_file"]
    assert result["skipped"] == {"missing_image": 2, **dict.fromkeys(once, 1)}
    assert "latin.txt" in result["examples"]["caption_not_utf8"]


def test_a_table_gives_one_sample_for_each_row(tmp_path):
    put(tmp_path / "img" / "a.jpg", picture(1))
    put(tmp_path / "img" / unicodedata.normalize("NFD", "é.png"), picture(2, "PNG"))
    rows = "\ufeffImage;Caption;Score\r\nimg/a.jpg;first;1\r\n;;\r\nimg/gone.jpg;x;2\r\n"
    rows += "img\\a.jpg;again;3\r\nimg/é.png;7;\r\n"
    result, samples = convert(put(tmp_path / "table.csv", rows))
    assert samples == {
        "000000000": {"jpg": picture(1), "txt": b"first", "json": b'{"score":"1"}'},
        "000000002": {"jpg": picture(1), "txt": b"again", "json": b'{"score":"3"}'},
        "000000003": {"png": picture(2, "PNG"), "txt": b"7", "json": b'{"score":null}'},
    }
    assert result["missing_images"] == 1
    assert result["examples"]["missing_image"].endswith("table.csv, line 4: there is no img/gone.jpg")


def test_columns_and_the_image_folder_can_be_named(tmp_path):
    put(tmp_path / "elsewhere" / "a.jpg", picture(1))
    table = put(tmp_path / "t.tsv", "Foto\tcaption\tAlt Text\na.jpg\tshort\tlong\n")
    options = ["--image-dir", tmp_path / "elsewhere", "--image-column", "foto", "--caption_column", "Alt Text"]
    assert convert(table, *options)[1]["000000000"] == {
        "jpg": picture(1),
        "txt": b"long",
        "json": b'{"caption":"short"}',
    }


def test_odd_json_values_are_counted(tmp_path):
    put(tmp_path / "a.jpg", picture(1))
    rows = [{"image": "a.jpg", "text": text} for text in ("fine", None, float("nan"), {"en": "a"}, "\ud83d")]
    rows += [{"image": image, "text": "x"} for image in (None, True, "a\0.jpg", "x" * 5000, "\ud83d.jpg")]
    result, samples = convert(put(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows))))
    assert samples == {"000000000": {"jpg": picture(1), "txt": b"fine"}}
    assert result["skipped"] == {
        "empty_caption": 2,
        "caption_not_text": 1,
        "caption_not_utf8": 1,
        "no_image_path": 2,
        "missing_image": 3,
    }


@pytest.mark.parametrize(
    "way_out", ["../data2/private.jpg", "..\\data2\\private.jpg", "ABSOLUTE", "link.jpg", "sub/private.jpg"]
)
def test_paths_leave_the_image_folder_only_when_asked(tmp_path, way_out):
    private = put(tmp_path / "data2" / "private.jpg", picture(9))
    inside = put(tmp_path / "data" / "a.jpg", picture(1))
    (tmp_path / "data" / "link.jpg").symlink_to(private)
    (tmp_path / "data" / "sub").symlink_to(private.parent)
    rows = f"image,caption\n{inside},in\n{way_out.replace('ABSOLUTE', str(private))},out\n"
    table = put(tmp_path / "data" / "t.csv", rows)
    result, samples = convert(table)
    assert (result["skipped"], len(samples)) == ({"outside_image_dir": 1}, 1)
    assert "--allow-outside" in result["examples"]["outside_image_dir"]
    assert convert(table, "--allow-outside", "--overwrite")[1]["000000001"]["jpg"] == picture(9)


def test_links_in_a_folder_neither_loop_nor_repeat(tmp_path):
    for stem in ("photos/z/a", "other/b"):
        put(tmp_path / f"{stem}.jpg", picture(1))
        put(tmp_path / f"{stem}.txt", stem)
    for name, target in {"loop": "photos", "alias": "photos/z", "away": "other"}.items():
        (tmp_path / "photos" / name).symlink_to(tmp_path / target)
    result, samples = convert(tmp_path / "photos")
    assert (list(samples), result["skipped"]) == (["z/a"], {"outside_image_dir": 1})
    assert list(convert(tmp_path / "photos", "--allow-outside", "--overwrite")[1]) == ["away/b", "z/a"]


def test_shuffle_mixes_the_shards_in_a_fixed_order(tmp_path):
    put(tmp_path / "a.jpg", picture(1))
    table = put(tmp_path / "t.csv", "image,caption\n" + "".join(f"a.jpg,row {n}\n" for n in range(8)))
    samples = convert(table, "--shuffle", "--samples-per-shard", 3)[1]
    assert [int(key) for key in samples] == [4, 2, 0, 6, 3, 1, 7, 5]
    assert all(members["txt"] == f"row {int(key)}".encode() for key, members in samples.items())


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"in/a.jpg": picture(1), "in/metadata.csv": "x"}, "in", "pass the table as --input"),
        ({"t.csv": "image,caption\nb.jpg,x\n"}, "t.csv", "there is no b.jpg). Check --image-dir"),
        ({"t.csv": "image,caption\n"}, "t.csv", "has no rows"),
        ({"t.csv": "image,caption\na.jpg,x\na.jpg,y,z\n", "a.jpg": picture(1)}, "t.csv", "line 3 has more cells"),
        ({}, "nothing.csv", "Check the path"),
    ],
)
def test_wrong_input_is_refused_before_anything_is_replaced(tmp_path, files, source, message):
    for name, content in files.items():
        put(tmp_path / name, content)
    put(tmp_path / "out" / "00000.tar", "precious")
    words = ["--input", tmp_path / source, "--output-dir", tmp_path / "out", "--overwrite", "--samples-per-shard", 1]
    assert message in refusal("convert", "pairs", *words)
    assert snapshot(tmp_path / "out") == {"00000.tar": b"precious"}


def test_nothing_usable_is_a_failure_that_shows_why(tmp_path):
    put(tmp_path / "a.jpg", "<html>")
    table = put(tmp_path / "t.csv", "image,caption\na.jpg,x\n")
    result = run("convert", "pairs", "--input", table, "--output-dir", tmp_path / "out")
    assert result.status == 1
    assert "No sample" in result.out
    assert "not_an_image" in result.out
    put(tmp_path / "a.jpg", picture(1))
    assert convert(table)[0]["samples"] == 1


@pytest.mark.parametrize(
    "cell", ['[""A wall"", ""Red bricks""]', "['A wall', 'Red bricks']", "['A wall'\n 'Red bricks']"]
)
def test_each_caption_of_a_list_is_a_sample(tmp_path, cell):
    put(tmp_path / "a.jpg", picture(1))
    rows = f'image,caption\na.jpg,"{cell}"\na.jpg,[2019]\na.jpg,007\na.jpg,None\na.jpg,[]\na.jpg,nan\na.jpg,#N/A\n'
    result, samples = convert(put(tmp_path / "t.csv", rows))
    assert [members["txt"] for members in samples.values()] == [b"A wall", b"Red bricks", b"[2019]", b"007", b"None"]
    assert list(samples)[:3] == ["000000000_0", "000000000_1", "000000001"]
    assert result["skipped"] == {"empty_caption": 3}


def test_images_inside_a_parquet_table(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr("flamingo_data.tools.convert.entries._MOST_EMBEDDED_BYTES", 1)
    put(tmp_path / "b.jpg", picture(2))
    cells = [{"bytes": picture(1, "PNG"), "path": "a.jpg"}, {"bytes": None, "path": "b.jpg"}, {"bytes": b"<html>"}]
    parquet.write_table(arrow.Table.from_pylist([{"image": cell, "text": 7} for cell in cells]), tmp_path / "t.parquet")
    result, samples = convert(tmp_path / "t.parquet")
    assert list(samples.values()) == [{"png": picture(1, "PNG"), "txt": b"7"}, {"jpg": picture(2), "txt": b"7"}]
    assert (result["skipped"], result["shards"]) == ({"not_an_image": 1}, 2)


def test_the_converter_takes_what_the_loader_reads(tmp_path):
    files = {"big": encode(Image.new("L", (4, 4)), "TIFF", big_tiff=True), "fake": b"GIF89a"}
    for stem, content in files.items():
        put(tmp_path / "photos" / f"{stem}.tif", content)
        put(tmp_path / "photos" / f"{stem}.txt", stem)
    result, samples = convert(tmp_path / "photos")
    assert (list(samples), result["skipped"]) == (["big"], {"not_an_image": 1})
