"""A long video is read by range, wherever it lies, and a store that fails is not taken for a damaged clip."""

import json
import re
import tarfile
import zipfile

import pytest
from PIL import Image

from flamingo_data import Loader
from flamingo_data.errors import StoreError
from flamingo_data.stores.local import LocalFile
from tests.stores.kinds import S3
from tests.support import servers
from tests.support.clips import clip, numbered_frame
from tests.support.video_chats import chat, loader_of, numbers_in, video_processor_of
from tests.support.vlms import shard_of

pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.slow
ONE_BY_ONE = {"task": "conversation", "batch_size": 1, "evaluate": True, "workers": 0}
STRETCH, ITS_FRAMES = {"start": 10, "end": 14}, [[40, 42, 44, 46, 49, 51, 53, 55]]


def long_clip(suffix="mp4"):
    """Four minutes, filled up to 15 MB."""
    return clip(960, fps=4, suffix=suffix, x264="bitrate=500:vbv-maxrate=500:vbv-bufsize=125:filler=1")


def bytes_asked(server):
    ranges = [re.findall(r"\d+", request.headers["Range"]) for request in server.requests]
    return sum(int(last) + 1 - int(first) for first, last in ranges)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_stretch_on_a_server_costs_its_own_bytes(tmp_path, serve, suffix):
    (tmp_path / f"long.{suffix}").write_bytes(long_clip(suffix))
    server = serve(servers.files(tmp_path))
    source = {"media_root": server.url}
    [batch] = loader_of(tmp_path, [chat(video=f"long.{suffix}", **STRETCH)], "qwen3", source=source)
    assert numbers_in(batch) == ITS_FRAMES
    assert bytes_asked(server) < len(long_clip(suffix)) / 3
    assert len(server.requests) < 30


def test_a_few_frames_of_a_whole_mp4_cost_its_header_and_their_own_bytes(tmp_path, serve):
    (tmp_path / "long.mp4").write_bytes(long_clip())
    server = serve(servers.files(tmp_path))
    task, source = {"video": {"frames": 2}}, {"media_root": server.url}
    [batch] = loader_of(tmp_path, [chat(video="long.mp4")], "qwen3", task, source, limits={"member_bytes": 10**6})
    assert numbers_in(batch) == [[0, 959]]
    assert bytes_asked(server) < len(long_clip()) / 3


def test_a_server_without_ranges_serves_it_whole(tmp_path, serve):
    (tmp_path / "long.mp4").write_bytes(long_clip())
    source = {"media_root": serve(servers.files(tmp_path, ranges=False)).url}
    [batch] = loader_of(tmp_path, [chat(video="long.mp4", **STRETCH)], "qwen3", source=source)
    assert numbers_in(batch) == ITS_FRAMES


def test_a_store_that_fails_in_the_middle_stops_the_run(tmp_path, serve):
    (tmp_path / "long.mp4").write_bytes(long_clip())
    server = serve(servers.files(tmp_path))
    server.fault = lambda request: 403 if 5e5 < request.start < 5e6 else None
    with pytest.raises(StoreError, match="403"):
        list(loader_of(tmp_path, [chat(video="long.mp4", **STRETCH)], "qwen3", source={"media_root": server.url}))


@pytest.mark.parametrize("place", ["folder", "shard", "media.tar", "media.zip"])
def test_a_stretch_on_a_disk_costs_its_own_bytes(tmp_path, monkeypatch, place):
    (tmp_path / "long.mp4").write_bytes(long_clip())
    if place == "shard":
        keys = {"processor": video_processor_of("qwen3"), **ONE_BY_ONE}
        loader = Loader(sources=shard_of(tmp_path / "tars", {"json": chat(**STRETCH), "mp4": long_clip()}), **keys)
    else:
        with tarfile.open(tmp_path / "media.tar", "w") as tar, zipfile.ZipFile(tmp_path / "media.zip", "w") as zipped:
            tar.add(tmp_path / "long.mp4", "long.mp4")
            zipped.write(tmp_path / "long.mp4", "long.mp4")
        source = {} if place == "folder" else {"media_root": str(tmp_path / place)}
        loader = loader_of(tmp_path, [chat(video="long.mp4", **STRETCH)], "qwen3", source=source)
    sizes, fetch = [], LocalFile.fetch
    monkeypatch.setattr(LocalFile, "fetch", lambda file, address: sizes.append(address[1]) or fetch(file, address))
    assert list(map(numbers_in, loader)) == [ITS_FRAMES]
    assert 0 < sum(sizes) < len(long_clip()) / 3


@pytest.mark.parametrize("store", ["gs", S3], indirect=True)
def test_a_folder_of_frames_in_a_store(store, folder):
    (folder / "frames").mkdir()
    for number in range(12):
        Image.fromarray(numbered_frame(number)).save(folder / "frames" / f"{number}.png")
    (folder / "chats.jsonl").write_text(json.dumps(chat(video="frames")))
    keys = {"processor": video_processor_of("qwen3"), **ONE_BY_ONE}
    [batch] = Loader(sources=f"{store.root}/chats.jsonl", storage_options=store.options, **keys)
    assert numbers_in(batch) == [list(range(12))]
