"""HDR and wide-gamut clips, against the published numbers of ITU-R BT.2100, BT.2087, BT.2390 and BT.2408."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

from flamingo_data import Loader
from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media.video.clip import Clip
from tests.media.test_odd_images import chunk, pixels_of, raw_png
from tests.support.shards import encode, write_shards

SDR, PQ, HLG = 14, 16, 18
SIDE = 16
# BT.2087's matrix, and that for Display P3.
FROM_709 = {
    9: np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
    12: np.array([[0.8225, 0.1775, 0.0], [0.0332, 0.9668, 0.0], [0.0171, 0.0724, 0.9105]]),
}
LUMA = np.array([0.2627, 0.6780, 0.0593])
#: Skin, sky, foliage, red and greys, all below the curve's knee.
PATCHES = np.array([[170, 125, 100], [80, 120, 175], [70, 110, 55], [175, 50, 55], [20] * 3, [90] * 3, [170] * 3])


def pq_of(nits):
    power = (np.asarray(nits) / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def signal_of(sdr, transfer, primaries=9):
    """SDR colours inside an HDR programme, by BT.2408's display-light mapping."""
    light = (sdr / 255) ** 2.4 @ FROM_709[primaries].T
    if transfer != HLG:
        return pq_of(203 * light) if transfer == PQ else light ** (1 / 2.4)
    scene = 0.203 * light * (0.203 * light @ LUMA)[:, None] ** (-0.2 / 1.2)
    high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)


def hdr_clip(signal, transfer, primaries=9, matrix=9, codec="libx264", container="mp4", full=False, parameters=""):
    """Four frames of 10 bits, with a square for each row of `signal`."""
    luma = signal @ LUMA
    levels = (0, 1023, 1023) if full else (64, 876, 896)
    chroma = [512 + levels[2] * (signal[:, c] - luma) / span for c, span in ((2, 1.8814), (0, 1.4746))]
    height, width, buffer = 4 * SIDE, SIDE * len(signal), io.BytesIO()
    frame = av.VideoFrame(width, height, "yuv420p10le")
    for plane, values in zip(frame.planes, [levels[0] + levels[1] * luma, *chroma]):
        row = np.rint(values).astype("<u2").repeat(plane.width // len(signal))
        plane.update(np.tile(np.pad(row, (0, plane.line_size // 2 - len(row))), (plane.height, 1)))
    options = {
        "libx264": {"x264-params": f"qp=1:{parameters}"},
        "libx265": {"x265-params": f"lossless=1:bframes=0:log-level=none:pools=none:{parameters}"},
        "ffv1": {},
    }
    with av.open(buffer, "w", format=container) as file:
        stream = file.add_stream(codec, 24, options[codec], width=width, height=height, pix_fmt="yuv420p10le")
        tags = {"color_trc": transfer, "color_primaries": primaries, "colorspace": matrix, "color_range": 1 + full}
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame.pts in range(4):
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


def middles(pixels):
    return np.asarray(pixels, int)[SIDE // 2, SIDE // 2 :: SIDE]


def shown(data):
    [(_, pixels)] = Clip(data, Limits()).frames([1])
    return middles(pixels)


def greys(signals):
    return np.repeat(np.asarray(signals)[:, None], 3, 1)


@pytest.mark.parametrize("transfer", [HLG, PQ, SDR])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"full": True},
        {"primaries": 12},
        {"codec": "libx265", "container": "mov"},
        {"codec": "ffv1", "container": "matroska"},
    ],
    ids=["H.264", "full range", "P3", "HEVC", "FFV1"],
)
def test_ordinary_colours_come_back_as_they_were(transfer, options):
    data = hdr_clip(signal_of(PATCHES, transfer, options.get("primaries", 9)), transfer, **options)
    assert np.abs(shown(data) - PATCHES).max() <= 2


@pytest.mark.parametrize("transfer", [HLG, PQ])
def test_hdr_without_other_tags_is_bt_2020(transfer):
    assert np.abs(shown(hdr_clip(signal_of(PATCHES, transfer), transfer, primaries=2, matrix=2)) - PATCHES).max() <= 2


@pytest.mark.skipif(av.library_versions["libavformat"][0] < 62, reason="FFmpeg 7 lets HEVC erase the container's tags")
def test_a_transfer_that_only_the_container_states():
    data = hdr_clip(signal_of(PATCHES, HLG), 1, codec="libx265", parameters="transfer=2")
    start = data.index(b"colrnclx") + 8
    assert np.abs(shown(data[:start] + struct.pack(">3H", 9, HLG, 9) + data[start + 6 :]) - PATCHES).max() <= 2


@pytest.mark.parametrize(("transfer", "signals"), [(HLG, [0, 0.38, 0.75, 1]), (PQ, [0, 0.38, 0.58, 0.752])])
def test_the_reference_levels_of_bt_2408(transfer, signals):
    """Black, the grey card at 26 nits, white at 203 nits, and the peak at 1,000."""
    expected = [0, 255 * (26 / 203) ** (1 / 2.4), rolled_off(203, 1000), 255]
    assert np.abs(shown(hdr_clip(greys(signals), transfer)) - greys(expected)).max() <= 2


def rolled_off(nits, peak):
    """BT.2390's curve, as a Bézier curve, and back from PQ by search."""
    level, white = (pq_of(each) / pq_of(peak) for each in (min(nits, peak), 203))
    knee = 1.5 * white - 0.5
    if (t := (level - knee) / (1 - knee)) > 0:
        level = (1 - t) ** 3 * knee + 3 * t * (1 - t) ** 2 * (knee + (1 - knee) / 3) + (3 * t**2 - 2 * t**3) * white
    return np.abs(pq_of(203 * (np.arange(256) / 255) ** 2.4) - level * pq_of(peak)).argmin()


MONITOR = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(40000000,1)"


@pytest.mark.parametrize(
    ("parameters", "peak"), [("", 1000), (MONITOR, 4000), (f"{MONITOR}:max-cll=400,100", 400), ("max-cll=0,0", 1000)]
)
def test_highlights_roll_off_up_to_the_stated_peak(parameters, peak):
    nits = [50, 120, 203, 350, 700, 1500, 4000, 10000]
    data = hdr_clip(greys(pq_of(nits)), PQ, codec="libx265", parameters=parameters)
    assert np.abs(shown(data) - greys([rolled_off(each, peak) for each in nits])).max() <= 1


@pytest.mark.parametrize(
    ("tags", "name"), [({"transfer": 9}, "logarithmic"), ({"transfer": 17}, "428"), ({"transfer": 2}, "Dolby Vision")]
)
def test_what_cannot_be_mapped_is_skipped(tags, name):
    data = hdr_clip(greys([0.5] * 4), **tags, codec="libx265").replace(b"hev1", b"dvhe").replace(b"hvc1", b"dvh1")
    with pytest.raises(BadSample, match=name) as caught:
        Clip(data, Limits())
    assert caught.value.reason == "unsupported_colour_space"


@pytest.mark.parametrize("transfer", [HLG, PQ])
def test_hdr_stills(transfer):
    signal = np.tile(signal_of(PATCHES, transfer).repeat(SIDE, 0), (SIDE, 1, 1))
    values = np.rint(signal * 65535).astype(">u2")
    png = raw_png(values, values.shape[1], 16, 2, chunk(b"cICP", bytes([9, transfer, 0, 1])))
    avif = encode(Image.fromarray(np.rint(signal * 255).astype(np.uint8)), "AVIF", quality=100, subsampling="4:4:4")
    start = avif.index(b"colrnclx") + 8
    for data in (png, avif[:start] + struct.pack(">2H", 9, transfer) + avif[start + 4 :]):
        assert np.abs(middles(pixels_of(data)) - PATCHES).max() <= 8  # Pillow gives 8 bits to map from.


def test_the_video_task_delivers_the_mapped_colours(tmp_path):
    shards = write_shards(tmp_path, [1], lambda _: {"mov": hdr_clip(signal_of(PATCHES, HLG), HLG), "txt": "a"})
    task = {"type": "video", "num_frames": 2, "size": [4 * SIDE, SIDE * len(PATCHES)]}
    [batch] = Loader(sources=shards, task=task, batch_size=1, evaluate=True, uint8_images=True, workers=0)
    assert np.abs(middles(batch["video"][0, :, 1].permute(1, 2, 0).numpy()) - PATCHES).max() <= 2


@pytest.mark.slow
def test_a_processor_sees_the_same_scene_in_sdr_and_in_hdr(tmp_path):
    from tests.support.vlms import VIDEO, message, processor_of

    chat = {"messages": [message("user", VIDEO, "What happens?"), message("assistant", "Nothing.")]}
    clips = [hdr_clip(PATCHES / 255, 1, primaries=1), *(hdr_clip(signal_of(PATCHES, each), each) for each in (HLG, PQ))]
    shards = write_shards(tmp_path, [3], lambda number: {"json": chat, "0.mp4": clips[number]})
    options = {"task": {"type": "conversation", "video": {"frames": 2}}, "batch_size": 1, "evaluate": True}
    loader = Loader(sources=shards, processor=processor_of("qwen2"), workers=0, **options)
    first, *others = (batch["pixel_values_videos"] for batch in loader)
    assert [float((other - first).abs().median()) < 0.03 for other in others] == [True, True]  # Two grey levels.
