"""A row's files are found in tars and zips, which the real programs have written."""

import io
import json
import multiprocessing
import os
import pickle
import random
import shutil
import subprocess
import sys
import tarfile
import unicodedata
import zipfile
from contextlib import ExitStack, closing
from itertools import islice

import pytest

from flamingo_data import Loader, Task
from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, ConfigError, StoreError
from flamingo_data.sources.archives import indexing, zips
from flamingo_data.sources.archives.indexing import open_archives
from flamingo_data.sources.archives.listing import member_names
from flamingo_data.sources.indexes import progress
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.media_root import MediaRoot
from flamingo_data.stores.streams import ReadContext
from tests.support import servers
from tests.support.archives import KINDS, write_archive
from tests.support.commands import put

FILES = {
    f"{number % 3}/{number}.jpg": random.Random(number).randbytes(100 * number) + b"jpg" * 50 for number in range(12)
}


@pytest.fixture(autouse=True)
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMINGO_DATA_INDEXES", str(tmp_path / "indexes"))
    return tmp_path / "indexes"


@pytest.fixture
def web(tmp_path):
    server = servers.Server(servers.files(tmp_path))
    yield server
    server.stop()


class FileBytes(Task):
    def prepare(self, sample):
        return sample["jpg"]

    def collate(self, examples):
        return list(examples)


def source_of(folder, paths, media_root, kind="shards"):
    rows = put(folder / "rows/rows.jsonl", "\n".join(json.dumps({"file_name": str(path)}) for path in paths))
    return {kind: rows, "media_root": media_root}


def read(source, **keys):
    keys = {"task": FileBytes(), "batch_size": 4, "workers": 0, "evaluate": True, **keys}
    with Loader(sources=[source], **keys) as loader:
        return [each for batch in loader for each in batch], loader.stats()["skipped"]


def fetcher(*locations, options=None, **limits):
    archives = open_archives(list(map(str, locations)), Limits(), options)
    return lambda path: archives.fetch(path, ReadContext(Limits(**limits)), options)


def halves(folder, suffix, top=""):
    items = [(top + name, data) for name, data in FILES.items()]
    return [write_archive(folder / f"{half}{suffix}", dict(items[half::2])) for half in (0, 1)]


@pytest.mark.parametrize("top", ["", "./", "images/", "mnt/data/v1/"])
@pytest.mark.parametrize("suffix", KINDS)
def test_a_path_finds_its_member_with_or_without_the_top_folders(tmp_path, suffix, top):
    fetch = fetcher(*halves(tmp_path, suffix, top))
    for name, data in FILES.items():
        assert fetch(name) == fetch(top + name) == fetch(f"./{name}") == data
    with pytest.raises(BadSample, match=r"missing_file.*'1/0\.jpg' is not in"):
        fetch("1/0.jpg")


@pytest.mark.parametrize("kind", ["shards", "manifest"])
@pytest.mark.parametrize("form", ["glob", "braces", "list", "folder", "folder above", "web", "web without ranges"])
def test_each_form_of_the_root_gives_the_files_and_counts_those_it_lacks(tmp_path, web, kind, form):
    folder = tmp_path / "all/media"
    paths = halves(folder, ".zip" if "web" in form else ".tar")
    web.respond = servers.files(tmp_path, ranges=form == "web")
    roots = {"glob": f"{folder}/*", "braces": f"{folder}/{{0..1}}.tar", "list": paths, "folder": folder}
    root = {**roots, "folder above": folder.parent}.get(form, f"{web.url}/all/media/{{0,1}}.zip?signature=x")
    source = source_of(tmp_path, [*FILES, "lost.jpg"], root, kind)
    assert read(source) == (list(FILES.values()), {"missing_file": 1})


@pytest.mark.parametrize("kind", ["shards", "manifest"])
def test_archives_and_folders_mix_but_nothing_else_is_read(tmp_path, kind):
    archive = write_archive(tmp_path / "a.tar", {"a.jpg": b"a"})
    paths = ["a.jpg", "b.jpg", put(tmp_path / "loose/b.jpg", b"b")] * 11 + [put(tmp_path / "private.jpg", b"private")]
    put(tmp_path / "rows/b.jpg", b"beside")
    mixed = source_of(tmp_path, paths, [archive, tmp_path / "loose"], kind)
    assert read(mixed) == ([b"a", b"b", b"b"] * 11, {"outside_media_root": 1})
    assert read({**mixed, "media_root": archive}) == ([b"a"] * 11, {"missing_file": 23})


def test_a_folder_that_was_unpacked_leaves_its_archives_alone(tmp_path, indexes):
    halves(tmp_path / "media", ".tar.gz")
    for name, data in FILES.items():
        put(tmp_path / "media" / name, data)
    assert read(source_of(tmp_path, FILES, tmp_path / "media")) == (list(FILES.values()), {})
    assert not indexes.exists()


def test_a_folder_whose_later_rows_are_still_packed_gives_both(tmp_path):
    halves(tmp_path / "media", ".zip")
    put(tmp_path / "media/loose.jpg", b"loose")
    found = read(source_of(tmp_path, ["loose.jpg"] * 40 + [*FILES] * 2, tmp_path / "media"))
    assert found == ([b"loose"] * 40 + [*FILES.values()] * 2, {})


def test_a_path_may_begin_with_the_archives_folder_or_name(tmp_path):
    names = ["coco/train.zip", "gqa/train.zip", "vg.tar.gz"]
    fetch = fetcher(*(write_archive(tmp_path / name, {"train/1.jpg": name.encode()}) for name in names))
    paths = ["coco/train/1.jpg", f"{tmp_path}/gqa/train/1.jpg", "vg/train/1.jpg"]
    assert list(map(fetch, paths)) == [name.encode() for name in names]
    with pytest.raises(BadSample, match="missing_file"):
        fetch("ocr/train/1.jpg")


def test_a_namesake_in_another_folder_never_stands_in(tmp_path):
    fetch = fetcher(write_archive(tmp_path / "a.tar", {"1.jpg": b"1", "thumbs/1.jpg": b"t1", "thumbs/2.jpg": b"t2"}))
    assert fetch("1.jpg") == b"1"
    with pytest.raises(BadSample, match="missing_file"):
        fetch("2.jpg")
    fetch = fetcher(write_archive(tmp_path / "b.tar", {"a/1.jpg": b"1", "masks/a/1.jpg": b"mask", "a/2.jpg": b"2"}))
    assert (fetch("a/1.jpg"), fetch("2.jpg")) == (b"1", b"2")


@pytest.mark.parametrize(
    "contents",
    [[{"a.jpg": b"1"}, {"a.jpg": b"2"}], [{"a.jpg": b"1"}, {"x/a.jpg": b"22"}], [{"x/a.jpg": b"1", "y/a.jpg": b"2"}]],
)
def test_a_name_that_could_be_two_members_is_an_error(tmp_path, contents):
    root = [write_archive(tmp_path / f"{number}.tar", files) for number, files in enumerate(contents)]
    root.append(write_archive(tmp_path / "b.zip", {"b.jpg": b"b"}))
    with pytest.raises(ConfigError, match=r"'a\.jpg' could be several members of .*0\.tar"):
        read(source_of(tmp_path, ["b.jpg", "a.jpg"], root))
    with pytest.raises(StoreError, match="could be several members"):
        read(source_of(tmp_path, ["b.jpg"] * 40 + ["a.jpg"], root), on_task_error="skip")


def test_one_file_in_two_archives_is_one_file(tmp_path):
    assert fetcher(*(write_archive(tmp_path / name, {"a.jpg": b"a"}) for name in ("0.tar", "1.zip")))("a.jpg") == b"a"


@pytest.mark.parametrize(
    "row",
    [
        {"image": "a.jpg"},
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.jpg"}]}]},
        {"conversations": [{"from": "user", "value": "See <img>a.jpg</img>."}]},
    ],
)
@pytest.mark.parametrize("root", ["media/0.tar", "media", "rows"])
def test_a_root_with_none_of_the_files_is_refused_at_the_start(tmp_path, row, root):
    write_archive(tmp_path / "media/0.tar", {"other/b.jpg": b"b"})
    source = {"shards": put(tmp_path / "rows/0.jsonl", json.dumps(row)), "media_root": tmp_path / root}
    example = r".*names such as 'other/b\.jpg'" if "media" in root else ""
    with pytest.raises(ConfigError, match=rf"none of the files .*a\.jpg{example}"):
        Loader(sources=[source], task=FileBytes(), batch_size=1, evaluate=True)


def test_a_part_of_a_download_will_do(tmp_path):
    source = source_of(tmp_path, ["lost.jpg"] * 40 + [*FILES], halves(tmp_path, ".tar"))
    assert read(source) == (list(FILES.values()), {"missing_file": 40})


@pytest.mark.parametrize(
    "command",
    ["tar cf a.tar .", "tar czf a.tar .", "zip -qr a.zip .", "zip -qr0 -fz a.zip .", "zip -qr - . | cat > a.zip"],
)
def test_what_tar_and_zip_write_with_untidy_names(tmp_path, command):
    if not shutil.which(command[:3]):
        pytest.skip(f"needs {command[:3]}")
    names = ["é 猫.JPG", "deep/" * 60 + "long.jpg", "empty.jpg"]
    for name in names:
        put(tmp_path / "in/top" / unicodedata.normalize("NFD", name), name.replace("empty.jpg", "") * 100)
    put(tmp_path / "in/__MACOSX/top/._empty.jpg", b"junk")
    put(tmp_path / "in/README", b"Hello")
    subprocess.run(command.replace(" a.", " ../a."), shell=True, cwd=tmp_path / "in", check=True)
    fetch = fetcher(*tmp_path.glob("a.*"))
    assert [fetch(name).decode() for name in names] == [name.replace("empty.jpg", "") * 100 for name in names]


def test_a_zip_from_windows_with_a_comment_and_a_program_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(zips, "_READ_BYTES", 37)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.comment, padded = b"Made up", zipfile.ZipInfo("top\\padded.jpg")
        padded.extra = b"\x35\xd9\0\x10" + bytes(4096)
        archive.writestr("top\\cafX.jpg", b"x" * 20)
        archive.writestr(padded, b"y" * 20)
    fetch = fetcher(put(tmp_path / "a.zip", b"MZ program" + data.getvalue().replace(b"cafX", "café".encode("cp437"))))
    assert (fetch("café.jpg"), fetch("padded.jpg")) == (b"x" * 20, b"y" * 20)


def test_members_that_cannot_be_used_cost_only_their_samples(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("flipped.jpg", b"abcdefgh")
        archive.writestr("bzip2.jpg", b"a", zipfile.ZIP_BZIP2)
        archive.writestr("bomb.jpg", bytes(100_000), zipfile.ZIP_DEFLATED)
    put(tmp_path / "a.zip", (tmp_path / "a.zip").read_bytes().replace(b"abcdefgh", b"abcdefgX"))
    with tarfile.open(tmp_path / "b.tar", "w") as archive:
        link = tarfile.TarInfo("link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(put(tmp_path / "private.jpg", b"private"))
        archive.addfile(link)
    fetch = fetcher(tmp_path / "a.zip", tmp_path / "b.tar", member_bytes=1000)
    reasons = {"flipped": "corrupt_member", "bzip2": "unsupported_member", "link": "unsupported_member"}
    for name, reason in {**reasons, "bomb": "member_too_large"}.items():
        with pytest.raises(BadSample, match=reason):
            fetch(f"{name}.jpg")


@pytest.mark.parametrize("suffix", KINDS)
def test_an_archive_that_is_cut_or_missing_is_named_at_the_start(tmp_path, indexes, suffix):
    path = write_archive(tmp_path / f"a{suffix}", FILES)
    for content, problem in [(path.read_bytes()[:3000], "damaged"), (b"<html>", "damaged"), (b"", "empty")]:
        with pytest.raises(ConfigError, match=rf"a{suffix} is {problem}"):
            fetcher(put(path, content))
    with pytest.raises(ConfigError, match=rf"b{suffix} is missing"):
        fetcher(tmp_path / f"b{suffix}")
    assert not list(indexes.glob("*/partial"))


def test_a_zip_with_any_bytes_changed_gives_its_own_files_or_our_errors(tmp_path):
    files, draw = dict(islice(FILES.items(), 3)), random.Random(0)
    whole = write_archive(tmp_path / "a.zip", files).read_bytes()
    for number in range(40):
        data = bytearray(whole)
        data[draw.randrange(len(data) - 200, len(data))] = draw.choice([0, 1, 255])
        try:
            fetch = fetcher(put(tmp_path / f"{number}.zip", bytes(data)))
            assert list(map(fetch, files)) == list(files.values())
        except (BadSample, ConfigError, StoreError):
            continue


def test_no_members_name_becomes_a_path(tmp_path, indexes):
    files = {"../../../up.jpg": b"up", f"{tmp_path}/absolute.jpg": b"absolute"}
    fetch = fetcher(write_archive(tmp_path / "a.tar.gz", files))
    assert list(map(fetch, files)) == list(files.values())
    assert not list(tmp_path.rglob("*.jpg"))


@pytest.mark.parametrize("free", [100, 400_000], ids=["beforehand", "meanwhile"])
def test_a_copy_that_does_not_fit_is_refused_and_leaves_nothing(tmp_path, indexes, monkeypatch, free):
    path = write_archive(tmp_path / "a.tar.gz", {"a.jpg": bytes(500_000)})
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ConfigError, match=r"Cannot unpack .*a\.tar\.gz.* free\. Set FLAMINGO_DATA_INDEXES"):
        fetcher(path)
    assert {each.name for each in indexes.glob("*/*")} == {"lock"}


def test_each_archive_is_unpacked_once_and_a_changed_one_again(tmp_path, indexes, caplog):
    def work(*paths):
        caplog.clear()
        assert fetcher(*paths)("0/0.jpg") == FILES["0/0.jpg"]
        return [" ".join(message.split()[:2]).replace(f"{tmp_path}/", "") for message in caplog.messages]

    first, second = halves(tmp_path, ".tar.gz")
    assert work(first) == ["Unpacking 0.tar.gz", "Indexing 0.tar.gz"]
    assert work(first, second) == ["Unpacking 1.tar.gz", "Indexing 0.tar.gz"]
    assert work(second, first, first) == []
    write_archive(second, {"new.jpg": b"new"})
    assert work(first, second) == ["Unpacking 1.tar.gz", "Indexing 0.tar.gz"]
    copies = list(indexes.glob("*/*/archive"))
    assert len(copies) == 2
    for copy in copies:
        shutil.rmtree(copy.parents[1])
    assert work(first, second) == ["Unpacking 0.tar.gz"]


def test_ranks_that_race_make_one_index(tmp_path, monkeypatch):
    paths, write = halves(tmp_path, ".tar.gz"), indexing._write_index
    monkeypatch.setattr(indexing, "_write_index", lambda *all_: (put(tmp_path / f"by{os.getpid()}", ""), write(*all_)))
    ranks = [multiprocessing.get_context("fork").Process(target=fetcher, args=paths) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 3
    assert len(list(tmp_path.glob("by*"))) == 1


def test_an_archive_that_changes_under_a_run_stops_it(tmp_path, web):
    write_archive(tmp_path / "a.tar", {"a.jpg": b"old"})
    fetchers = fetcher(tmp_path / "a.tar"), fetcher(f"{web.url}/a.tar")
    write_archive(tmp_path / "a.tar", {"b.jpg": b"new" * 9000})
    for fetch in fetchers:
        with pytest.raises(StoreError, match="changed while it was being read"):
            fetch("a.jpg")


@pytest.mark.parametrize("store", ["http", pytest.param("s3", marks=pytest.mark.servers)])
def test_a_remote_image_costs_one_request_in_any_process(tmp_path, web, store):
    files = {
        suffix: {f"{suffix}/{name}": data for name, data in FILES.items()} for suffix in (".tar", ".zip", ".0.zip")
    }
    names = [write_archive(tmp_path / f"bucket/a{suffix}", own).name for suffix, own in files.items()]
    with ExitStack() as stack:
        root, options = f"{web.url}/bucket", None
        if store == "s3":
            stack.callback((s3 := servers.S3(tmp_path)).stop)
            web.respond, root = s3.forward, "s3://bucket"
            options = {"endpoint_url": web.url, "key": servers.S3_KEY, "secret": servers.S3_SECRET}
            source = source_of(tmp_path, files[".zip"], root)
            assert read(source, storage_options=options) == (list(FILES.values()), {})
        archives = pickle.loads(pickle.dumps(open_archives([f"{root}/{name}" for name in names], Limits(), options)))
        for name, data in (item for own in files.values() for item in own.items()):
            web.requests.clear()
            assert (archives.fetch(name, ReadContext(), options), len(web.requests)) == (data, 1)


def test_a_remote_tar_of_clips_is_listed_without_them_and_one_of_images_in_few_requests(tmp_path, web):
    write_archive(tmp_path / "clips.tar", {f"{number}.mp4": bytes(1_100_000) for number in range(4)})
    write_archive(tmp_path / "images.tar", {f"{number}.jpg": bytes(3000) for number in range(1000)})
    assert len(list(member_names(f"{web.url}/clips.tar", clips := ReadContext()))) == 4
    assert len(list(member_names(f"{web.url}/images.tar", images := ReadContext()))) == 1000
    assert clips.bytes_fetched < 100_000
    assert images.requests < 10


@pytest.mark.parametrize("suffix", KINDS)
def test_a_member_opens_as_a_range_where_it_is_not_compressed(tmp_path, web, suffix):
    clip = random.Random(0).randbytes(100_000)
    write_archive(tmp_path / f"a{suffix}", {"0.mp4": b"before", "1.mp4": clip, "2.mp4": b"after"})
    assert list(member_names(f"{web.url}/a{suffix}", ReadContext())) == ["0.mp4", "1.mp4", "2.mp4"]
    archives, reading = open_archives([f"{web.url}/a{suffix}"], Limits(), None), ReadContext()
    with closing(archives.open("1.mp4", reading, None)) as member:
        assert member.size() == len(clip)
        assert [member.read(offset, 10) for offset in (99_995, 5, 100_001)] == [clip[-5:], clip[5:15], b""]
    assert (reading.bytes_fetched < 100) == (suffix != ".zip")


def test_a_folder_of_frames_is_listed_across_archives(tmp_path):
    names = ["top/a/1.jpg", "top/ab/1.jpg", "top/a/notes.txt", "top/a/._1.jpg", "top/a/deep/1.jpg", "top/a/10.png"]
    paths = [write_archive(tmp_path / "0.tar", {name: name.encode() for name in names})]
    paths.append(write_archive(tmp_path / "1.zip", {"a/2.jpg": b"a/2.jpg"}))
    root = MediaRoot([str(tmp_path)], open_archives(list(map(str, paths)), Limits(), None))
    files = LooseFiles(ReadContext(), None, root, root.folders)
    frames = [files.fetch(frame) for frame in files.files_in(files.address_of("a/"))]
    assert frames == [b"top/a/1.jpg", b"a/2.jpg", b"top/a/10.png"]
    assert files.files_in(files.address_of("a/1.jpg")) == files.files_in(files.address_of("b")) == []


def test_a_run_moves_from_loose_files_to_their_archives(tmp_path):
    for name, data in FILES.items():
        put(tmp_path / "loose" / name, data)
    keys = {"task": FileBytes(), "batch_size": 2, "batches_per_epoch": 6, "workers": 0}
    with Loader(sources=[source_of(tmp_path, FILES, tmp_path / "loose")], **keys) as loose:
        next(batches := iter(loose))
        state, rest = loose.state_dict(), list(batches)
    with Loader(sources=[source_of(tmp_path, FILES, halves(tmp_path, ".zip"))], **keys) as packed:
        packed.load_state_dict(state)
        assert list(packed) == rest


@pytest.mark.slow
def test_many_members_are_indexed_by_several_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_BYTES_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(progress, "usable_cores", lambda: 2)
    files = {f"top/{number // 7}/{number % 7}.jpg": b"%d" % number for number in range(70_000)}
    items = list(files.items())
    shares = {
        "a.zip": items[:66_000],
        "b.tar": items[66_000:69_000],
        "c.tar.gz": items[69_000:69_500],
        "d.tgz": items[69_500:],
    }
    paths = [write_archive(tmp_path / name.replace("a.zip", "a.0.zip"), dict(own)) for name, own in shares.items()]
    fetch = fetcher(*paths)
    assert all(fetch(name[4:]) == data for name, data in items[::13])
    with pytest.raises(ConfigError, match=r"cut\.tar is damaged"):
        fetcher(*paths[1:], put(tmp_path / "cut.tar", paths[1].read_bytes()[:5000]))


@pytest.mark.slow
def test_a_script_without_a_main_guard_may_index_while_it_has_threads(tmp_path):
    script = f"""
import threading
from flamingo_data.common.limits import Limits
from flamingo_data.sources.archives.indexing import open_archives
from flamingo_data.sources.indexes import progress
progress._BYTES_WORTH_A_PROCESS, progress.usable_cores = 1, lambda: 2
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(open_archives({list(map(str, halves(tmp_path, ".tar")))}, Limits(), None).has("0/0.jpg"))
"""
    assert subprocess.check_output([sys.executable, put(tmp_path / "train.py", script)], timeout=60) == b"True\n"


@pytest.mark.slow
def test_packed_chats_on_frames_and_clips_are_the_same_from_remote_archives_as_from_loose_files(tmp_path, web):
    from tests.support.chats import picture, turns
    from tests.support.clips import clip
    from tests.support.vlms import processor_of

    frames = {f"frames/{n}/{k}.png": picture(20 * n + k, 32, 32) for n in range(4) for k in (1, 2, 10, 11)}
    clips = {f"clips/{n}.mp4": clip(16, 32, 32, first=20 * n) for n in range(4)}
    for name, data in {**frames, **clips}.items():
        put(tmp_path / "loose" / name, data)
    write_archive(tmp_path / "a.tar.gz", {f"top/{name}": data for name, data in frames.items()})
    write_archive(tmp_path / "b.0.zip", clips)
    videos = [*clips, *(f"frames/{n}" for n in range(4))]
    rows = put(tmp_path / "a.json", json.dumps([{"video": v, "conversations": turns("<video>\nq", v)} for v in videos]))

    def batches(media_root, **keys):
        sizes = {"batch_size": 1, "batches_per_epoch": 4, "packing": {"max_tokens": 256}, "rank": 1, "world_size": 2}
        source = {"shards": rows, "media_root": media_root, "task": "conversation"}
        with Loader(sources=[source], processor=processor_of("qwen2"), **sizes, **keys) as loader:
            found = [(batch.info.keys, batch["pixel_values_videos"].tolist()) for batch in loader]
            assert not loader.stats()["skipped"]
            return found

    remote = batches([f"{web.url}/a.tar.gz", f"{web.url}/b.0.zip"], workers=2, processes=2)
    assert remote == batches(tmp_path / "loose", workers=0)
