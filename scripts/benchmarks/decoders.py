"""Two frames a second as RGB from the video chats' clips, by each decoder on one thread."""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Callable

import av
import numpy as np

from benchmarks.chats import chat_data
from benchmarks.setting import Rows, Setting
from flamingo_data.common.limits import Limits
from flamingo_data.media.video.clip import Clip, evenly_spaced

_FPS, _CLIPS = 2, 4


def measure(setting: Setting) -> Rows:
    files = [path.read_bytes() for path in sorted((chat_data(setting) / "videos").glob("*.mp4"))[:_CLIPS]]
    clips = [Clip(file, Limits()) for file in files]
    wanted = [evenly_spaced(len(clip), int(len(clip) / clip.fps * _FPS)) for clip in clips]
    decoders: dict[str, Callable[[bytes, Sequence[int]], Any]] = {"flamingo_data": _ours, "PyAV": _pyav}
    sys.path.append(str(setting.peers / "decoders"))
    for name, peer in ("torchcodec", _torchcodec), ("decord", _decord):
        try:
            peer(files[0], [0])
            decoders[name] = peer
        except (ImportError, RuntimeError, OSError):
            advice = "run .ci/install-peers FOLDER decoders, and pass --peers FOLDER; torchcodec also needs FFmpeg"
            print(f"{name} is left out: {advice}.", file=sys.stderr)
    reference, seconds = _pyav(files[0], wanted[0]).astype(np.int16), dict.fromkeys(decoders, float("inf"))
    apart = {name: int(np.abs(decode(files[0], wanted[0]) - reference).max()) for name, decode in decoders.items()}
    for _ in range(setting.rounds):
        for name, decode in decoders.items():
            start = time.process_time()
            for file, indices in zip(files, wanted):
                decode(file, indices)
            seconds[name] = min(seconds[name], time.process_time() - start)
    return [
        {
            "decoder": name,
            "CPU ms a clip": 1e3 * seconds[name] / len(files),
            "speed over PyAV": seconds["PyAV"] / seconds[name],
            "grey levels from PyAV": apart[name],
        }
        for name in decoders
    ]


def _ours(file: bytes, indices: Sequence[int]) -> Any:
    return np.stack([frame for _, frame in Clip(file, Limits()).frames(indices)])


def _pyav(file: bytes, indices: Sequence[int]) -> Any:
    with av.open(io.BytesIO(file), "r") as container:
        stream, wanted = container.streams.video[0], set(indices)
        stream.codec_context.thread_count = 1
        frames = (frame for at, frame in enumerate(container.decode(stream)) if at in wanted)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


def _torchcodec(file: bytes, indices: Sequence[int]) -> Any:
    decoder = import_module("torchcodec.decoders").VideoDecoder(file, num_ffmpeg_threads=1, dimension_order="NHWC")
    return decoder.get_frames_at(list(indices)).data.numpy()


def _decord(file: bytes, indices: Sequence[int]) -> Any:
    return import_module("decord").VideoReader(io.BytesIO(file), num_threads=1).get_batch(list(indices)).asnumpy()
