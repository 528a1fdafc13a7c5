"""The video task, taking 16 frames from 30-second clips, against decoding each clip whole to take the same frames."""

from __future__ import annotations

import io
import statistics
import time
from pathlib import Path
from typing import Any, Callable

import av
import numpy as np
from PIL import Image

from benchmarks.setting import Rows, Setting
from flamingo_data.common.files import atomic_write
from flamingo_data.media.pixels import Crop, resize
from flamingo_data.task import Sample
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video import VideoTaskOptions, make_video_task

CLIPS, SECONDS, FPS, HEIGHT, WIDTH = 2, 30, 30, 360, 640
KEYFRAME_INTERVAL = 250  # x264's default. Cameras and streaming services use shorter ones, which favour seeking.
FRAMES, SIDE = 16, 256
WINDOWS_PER_CLIP = 12


def measure(setting: Setting) -> Rows:
    """Clips per second on one thread."""
    clips = [_clip(setting.scratch / "video", number) for number in range(CLIPS)]
    task = make_video_task(TaskContext(), VideoTaskOptions(num_frames=FRAMES, size=SIDE))
    samples = [
        Sample(f"{number}-{window}", {"mp4": clip, "txt": b"A pan."})
        for number, clip in enumerate(clips)
        for window in range(WINDOWS_PER_CLIP)
    ]
    timings = [(_rate(task.prepare, samples), _rate(_from_whole_clip, clips)) for _ in range(setting.rounds)]
    sampled, whole = map(statistics.median, zip(*timings))
    return [{"sampled clips/s": sampled, "whole clips/s": whole, "speed-up": sampled / whole}]


def _rate(step: Callable[[Any], object], items: list[Any]) -> float:
    start = time.perf_counter()
    for item in items:
        step(item)
    return len(items) / (time.perf_counter() - start)


def _from_whole_clip(clip: bytes) -> list[Any]:
    """Kind to the baseline: it converts and resizes only the frames that it keeps."""
    width = round(WIDTH * SIDE / HEIGHT)
    with av.open(io.BytesIO(clip), "r") as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        kept = [frame for index, frame in enumerate(container.decode(stream)) if index < FRAMES]
    crop = Crop(0, (width - SIDE) // 2, SIDE, SIDE)
    return [resize(np.asarray(frame.to_ndarray(format="rgb24"), np.uint8), (SIDE, width), crop) for frame in kept]


def _clip(folder: Path, number: int) -> bytes:
    """H.264 of two textured scenes that pan against each other."""
    path = folder / f"clip-{number}.mp4"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 256, (HEIGHT // 8, WIDTH, 3), np.uint8)
        scene = np.asarray(Image.fromarray(noise).resize((8 * WIDTH, HEIGHT), Image.Resampling.BICUBIC))
        with atomic_write(path) as file, av.open(file, "w", format="mp4") as container:
            options = {"preset": "veryfast", "x264-params": f"keyint={KEYFRAME_INTERVAL}:scenecut=0"}
            stream = container.add_stream("libx264", rate=FPS, options=options)
            stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuv420p"
            for index in range(SECONDS * FPS):
                far, near = scene[: HEIGHT // 2, index:], scene[HEIGHT // 2 :, 3 * (SECONDS * FPS - index) :]
                picture = np.concatenate([far[:, :WIDTH], near[:, :WIDTH]])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
            container.mux(stream.encode())
    return path.read_bytes()
