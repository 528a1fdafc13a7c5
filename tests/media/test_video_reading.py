"""`Clip`: the right frames from every kind of file, and a `BadSample` from everything else."""

import io
import random
import re
import struct
import threading
from contextlib import suppress
from fractions import Fraction
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import av
import numpy as np
import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media.notes import Noting
from flamingo_data.media.video import times as frame_times
from flamingo_data.media.video.clip import Clip
from flamingo_data.media.video.containers import Length, check_length
from flamingo_data.media.video.times import Stretch
from tests.support.clips import clip, encode, number_of, numbered_frame, with_display_matrix

LIMITS = Limits()
KINDS = {
    "mp4": {},
    "mov": {"suffix": "mov"},
    "mkv": {"suffix": "mkv"},
    "webm": {"suffix": "webm", "codec": "libvpx-vp9"},
    "avi": {"suffix": "avi", "codec": "mpeg4"},
    "avi with B-frames": {"suffix": "avi"},
    "open GOP": {"x264": "open-gop=1"},
    "open GOP in mkv": {"x264": "open-gop=1", "suffix": "mkv"},
    "gradual refresh": {"x264": "intra-refresh=1"},
    "10 bits": {"pix_fmt": "yuv420p10le"},
    "variable rate": {"milliseconds": tuple(index * index + 10 * index for index in range(40))},
}


def numbers(opened, indices):
    return [number_of(pixels) for _, pixels in opened.frames(indices)]


def reason(source, limits=LIMITS):
    with pytest.raises(BadSample) as caught:  # noqa: PT012
        opened = Clip(source, limits)
        list(opened.frames(range(len(opened))))
    return caught.value.reason


def remuxed(data, change, options=None):
    """The same packets in a new MP4, after `change(packets)`, as `ffmpeg -c copy` would write them."""
    buffer = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(buffer, "w", format="mp4", options=options) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux() if packet.size]):
            packet.stream = stream
            target.mux(packet)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_every_frame_is_found_by_its_number(kind):
    opened, draw = Clip(clip(40, **KINDS[kind]), LIMITS), random.Random(0)
    assert (len(opened), opened.height, opened.width) == (40, 48, 80)
    for index in range(40):
        indices = [index, *draw.sample(range(40), index % 4)]
        assert numbers(opened, indices) == sorted(set(indices))


def test_seeking_and_skipping_change_no_pixel():
    noise = np.random.default_rng(0).integers(0, 256, (48, 160, 3), np.uint8)
    data = encode([noise[:, index : index + 80] for index in range(40)])
    opened = Clip(data, LIMITS)
    whole = dict(opened.frames(range(40)))
    with av.open(io.BytesIO(data)) as container:
        assert all(np.array_equal(f.to_ndarray(format="rgb24"), whole[i]) for i, f in enumerate(container.decode()))
    for index in range(33):
        assert all(np.array_equal(pixels, whole[i]) for i, pixels in opened.frames([index, index + 7]))


def test_frames_are_read_without_decoding_the_rest():
    data = bytearray(clip(40))
    with av.open(io.BytesIO(data)) as container:
        second_keyframe = [packet for packet in container.demux() if packet.is_keyframe][1]
        data[second_keyframe.pos + 4 : second_keyframe.pos + second_keyframe.size] = bytes(second_keyframe.size - 4)
    assert numbers(Clip(bytes(data), LIMITS), [3, 11, 24, 39]) == [3, 11, 24, 39]
    assert reason(bytes(data)) == "corrupt_video"


def test_frames_that_an_edit_list_hides_are_not_counted():
    def start_at_frame_five(packets):
        shift = 5 * packets[0].duration
        for packet in packets:
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    opened = Clip(remuxed(clip(40), start_at_frame_five), LIMITS)
    assert (len(opened), numbers(opened, [0, 7, 34])) == (35, [5, 12, 39])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
@pytest.mark.parametrize("fps", [60, Fraction(30000, 1001)])
def test_a_constant_rate_survives_the_containers_clock(suffix, fps):
    opened = Clip(clip(20, fps=fps, suffix=suffix), LIMITS)
    assert (opened.constant_rate, opened.fps) == (True, float(fps))


def test_a_variable_rate_keeps_each_frames_time():
    opened = Clip(clip(5, milliseconds=(0, 10, 20, 200, 400)), LIMITS)
    assert (opened.constant_rate, opened.fps) == (False, 10)
    assert [opened.seconds(index) * 1000 for index in range(5)] == [0, 10, 20, 200, 400]


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_rotation_is_honoured(rotation):
    data = clip(8, rotation=rotation)
    with av.open(io.BytesIO(data)) as container:
        assert next(container.decode()).rotation % 360 == rotation
    opened = Clip(data, LIMITS)
    assert (opened.height, opened.width, numbers(opened, range(8))) == (48, 80, list(range(8)))


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [((0, -1, 1, 0), np.rot90), ((-1, 0, 0, 1), np.fliplr), ((0, 1, 1, 0), lambda stored: stored.swapaxes(0, 1))],
)
def test_a_turn_is_told_from_a_mirror(matrix, shown):
    stored = np.zeros((48, 80, 3), np.uint8)
    stored[:16, :16] = 255
    ((_, pixels),) = Clip(with_display_matrix(encode([stored]), *matrix), LIMITS).frames([0])
    assert np.array_equal(pixels > 127, shown(stored) > 127)


def test_pixels_are_made_square():
    opened = Clip(clip(4, sample_aspect_ratio=Fraction(3, 2)), LIMITS)
    assert (opened.width, next(opened.frames([1]))[1].shape) == (120, (48, 120, 3))


@pytest.mark.parametrize(
    ("space", "levels", "ycbcr"),
    [(1, 1, (83, 134, 196)), (1, 2, (78, 135, 206)), (6, 1, (96, 126, 195)), (6, 2, (94, 126, 204))],
    ids=["BT.709", "BT.709 full range", "BT.601", "BT.601 full range"],
)
def test_colours_follow_the_clips_tags(space, levels, ycbcr):
    red = np.array(ycbcr, np.uint8)
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=24, width=32, height=32, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.color_range = space, levels
        frame = av.VideoFrame.from_ndarray(np.tile(red[:, None, None], (1, 32, 32)), format="yuv444p")
        container.mux([*stream.encode(frame), *stream.encode()])
    ((_, pixels),) = Clip(buffer.getvalue(), LIMITS).frames([0])
    assert np.abs(pixels - np.array([200, 40, 90])).max() <= 4


def test_limits_are_exact():
    assert len(Clip(clip(40), Limits(frame_pixels=48 * 80, clip_frames=40))) == 40
    assert reason(clip(40), Limits(frame_pixels=48 * 80 - 1)) == "frame_too_large"
    assert reason(clip(40), Limits(frame_pixels=100)) == "frame_too_large"
    assert reason(clip(40), Limits(clip_frames=39)) == "clip_too_long"
    assert reason(clip(40, suffix="mkv"), Limits(clip_frames=39)) == "clip_too_long"


def test_what_is_no_clip_is_a_bad_sample(tmp_path):
    sound = io.BytesIO()
    with av.open(sound, "w", format="mp4") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    for data in (b"", b"<html>Not found</html>", clip(40)[:1500], sound.getvalue()):
        (tmp_path / "clip.mp4").write_bytes(data)
        assert reason(data) == reason(tmp_path / "clip.mp4") == "corrupt_video"
    assert reason(tmp_path / "gone.mp4") == "missing_file"


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_damage_raises_nothing_but_bad_sample(suffix):
    draw, refused = random.Random(0), 0
    for _ in range(100):
        data = bytearray(clip(20, suffix=suffix))
        for _ in range(draw.choice([1, 20])):
            data[draw.randrange(len(data))] = draw.choice([0, 128, 255])
        try:
            opened = Clip(bytes(data), LIMITS)
            assert all(p.shape == (opened.height, opened.width, 3) for _, p in opened.frames(range(len(opened))))
        except BadSample:
            refused += 1
    assert refused > 10


def test_a_playlist_opens_no_other_file_or_url(tmp_path, monkeypatch):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(encode([numbered_frame(1)] * 4))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/other.mp4"
        playlists = {
            "list.mp4": "ffconcat version 1.0\nfile other.mp4\n",
            "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
        }
        try:
            for name, text in playlists.items():
                (tmp_path / name).write_text(text)
                assert reason(text.encode()) == reason(tmp_path / name) == "corrupt_video"
        finally:
            server.shutdown()
    assert not requests
    with av.open("list.mp4") as container:  # Left to itself, FFmpeg does follow it.
        assert len(list(container.decode())) == 4


def recorded_live(suffix, movflags=""):
    """As written to a pipe, which leaves the lengths unstated."""
    whole, pipe = io.BytesIO(clip(20, **KINDS[suffix])), SimpleNamespace(write=(data := bytearray()).extend)
    options = {"movflags": "frag_keyframe+empty_moov" + movflags} if suffix == "mp4" else {}
    if suffix in ("mkv", "webm"):
        suffix, options = suffix.replace("mkv", "matroska"), {"cluster_time_limit": "200"}
    with av.open(whole) as source, av.open(pipe, "w", format=suffix, options=options) as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                container.mux(packet)
    return bytes(data)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi"])
def test_a_file_that_is_cut_off_anywhere_is_damaged(suffix):
    data = clip(20, **KINDS[suffix])
    assert len(Clip(data + b"appended by a camera", LIMITS)) == 20
    assert {reason(data[:end]) for end in range(0, len(data) - 200, 41)} == {"corrupt_video"}


@pytest.mark.parametrize("suffix", ["mkv", "webm"])
def test_a_download_that_ends_in_zeros_is_damaged(suffix):
    data = clip(40, **KINDS[suffix])
    unfinished = data[: len(data) * 3 // 4].ljust(len(data), b"\0")
    assert reason(unfinished) == "corrupt_video"
    for damaged in (unfinished, data[:-300]):
        with pytest.raises(BadSample, match="cut short"):
            Clip(damaged, LIMITS, Stretch(1))


@pytest.mark.parametrize("suffix", ["mp4", "webm"])
def test_a_live_recording_is_read_unless_it_is_cut_off(suffix):
    data = recorded_live(suffix)
    assert len(Clip(data, LIMITS)) == 20
    assert reason(data[: len(data) * 7 // 8]) == "corrupt_video"


def length_and_notes(data):
    with Noting(notes := []):
        return len(Clip(data, LIMITS)), notes


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "webm", "avi"])
def test_a_clip_of_stated_length_has_no_note(suffix):
    assert length_and_notes(clip(20, **KINDS[suffix])) == (20, [])


@pytest.mark.parametrize(
    ("suffix", "movflags"), [("mkv", ""), ("webm", ""), ("avi", ""), ("mp4", ""), ("mp4", "+dash")]
)
def test_no_cut_of_a_live_recording_passes_unnoticed(suffix, movflags):
    data, shorter = recorded_live(suffix, movflags), 0
    parts = [match.start() for match in re.finditer(b"\x1f\x43\xb6\x75|....(moof|mdat|sidx)|00dc", data, re.DOTALL)]
    for end in [*parts, *range(0, len(data), 97)]:
        with suppress(BadSample):
            length, notes = length_and_notes(data[:end])
            assert length == 20 or notes == ["clip_length_unstated"]
            shorter += length < 20
    assert shorter


def test_fragments_are_held_to_their_index():
    data = recorded_live("mp4")
    assert length_and_notes(data) == (20, [])
    data = data[: data.rindex(b"mfra") - 4]
    first, second = (match.start() for match in re.finditer(b"....moof", data, re.DOTALL))
    entries = [struct.pack(">I8x", size) for size in (second - first, len(data) - second)]
    index = struct.pack(">I4s4xII8x2xH", 56, b"sidx", 1, 24, 2) + b"".join(entries)
    whole, cut = (io.BytesIO(data[:first] + index + data[first:end]) for end in (None, second))
    assert check_length(whole, 100) is Length.WHOLE
    assert reason(cut.getvalue()) == reason(data[: data.rindex(b"mdat") - 4]) == "corrupt_video"


def test_an_avi_that_is_cut_off_past_its_first_gigabyte_is_damaged():
    more = b"RIFF" + struct.pack("<I", 104) + b"AVIX" + b"JUNK" + struct.pack("<I", 92) + bytes(92)
    data = clip(20, **KINDS["avi"]) + more
    assert (len(Clip(data, LIMITS)), reason(data[:-1])) == (20, "corrupt_video")


@pytest.mark.parametrize(("space", "name"), [(8, "YCgCo"), (10, "BT.2020 constant luminance"), (14, "ICtCp")])
def test_a_colour_space_that_cannot_be_converted_is_named(space, name):
    with pytest.raises(BadSample, match=name) as caught:
        Clip(clip(2, colorspace=space), LIMITS)
    assert caught.value.reason == "unsupported_colour_space"


@pytest.mark.parametrize("kind", KINDS)
def test_a_stretch_has_the_frames_between_its_bounds(kind):
    whole = Clip(clip(40, **KINDS[kind]), LIMITS)
    for first, end in (0, 5), (11, 12), (12, 30), (22, 39):
        stretch = Stretch(float(whole.seconds(first)), float(whole.seconds(end)))
        opened = Clip(clip(40, **KINDS[kind]), LIMITS, stretch)
        assert numbers(opened, range(len(opened))) == list(range(first, end))
        assert opened.start_seconds == pytest.approx(stretch.start)


@pytest.mark.parametrize(
    "change",
    [lambda packets: packets, lambda packets: packets[:-2], lambda packets: packets[3:], "hidden", "negative offsets"],
)
@pytest.mark.parametrize("kind", ["mp4", "open GOP", "variable rate"])
def test_an_mp4s_header_gives_the_times_of_its_packets(kind, change, monkeypatch):
    def hidden(packets):
        for packet in packets:
            packet.pts, packet.dts = packet.pts - 2500, packet.dts - 2500
        return packets

    options = {"movflags": "negative_cts_offsets"} if change == "negative offsets" else {}
    data = remuxed(clip(40, **KINDS[kind]), hidden if change == "hidden" else list if options else change, options)

    def shown():
        opened = Clip(data, LIMITS)
        seconds = [opened.seconds(index) for index in range(len(opened))]
        return seconds, opened.average_fps, numbers(opened, range(0, len(opened), 3))

    from_header = shown()
    monkeypatch.setattr(frame_times, "composition_offsets", lambda *_: None)
    assert from_header == shown()
