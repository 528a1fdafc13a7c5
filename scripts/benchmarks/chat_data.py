"""Instruction data of today's kind, made of a caption set's pictures and words. Its shares and sizes are guesses.

images  3,000 chats in FineVision's Parquet layout, with 1 to 4 images of log-normal area around 640 x 480
texts   1,200 chats without images, with longer answers
videos  48 chats in JSON lines, on 8 H.264 clips of 10 to 40 seconds, 640 x 360 at 30 fps, with B-frames
"""

from __future__ import annotations

import io
import json
import math
import random
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

from benchmarks.setting import DataSet

#: Pages are PNGs of printed text. The others are photographs.
_IMAGE_SHARES = {"baseline": 40, "progressive": 15, "png": 17.5, "page": 17.5, "webp": 10}
_PHOTO_FORMATS: dict[str, dict[str, Any]] = {
    "baseline": {"format": "JPEG", "quality": 85},
    "progressive": {"format": "JPEG", "quality": 85, "progressive": True},
    "png": {"format": "PNG"},
    "webp": {"format": "WEBP", "quality": 85},
}
_DISTINCT_IMAGES, _FILES, _MOST_WORDS = 400, 4, 6000
_CLIPS, _FPS, _HEIGHT, _WIDTH = 8, 30, 360, 640
_IMAGES_COLUMN = pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()}))


def write_chat_data(source: DataSet, folder: Path) -> Path:
    """Fill `folder` with `images`, `texts` and `videos`, unless an earlier call has."""
    if not (folder / "videos" / "chats.jsonl").exists():
        author = _Author(source)
        author.write_chats(folder / "images", 3000, 60, [author.image() for _ in range(_DISTINCT_IMAGES)])
        author.write_chats(folder / "texts", 1200, 300, [])
        author.write_video_chats(folder / "videos", 48)
    return folder


class _Author:
    def __init__(self, source: DataSet) -> None:
        pairs = source.pairs(200)
        self._photos = [Image.open(io.BytesIO(image)).convert("RGB") for image, _ in pairs]
        self._vocabulary = b" ".join(caption for _, caption in pairs).decode().split()
        self._random = random.Random(0)

    def words(self, count: float) -> str:
        return " ".join(self._random.choices(self._vocabulary, k=min(max(1, int(count)), _MOST_WORDS)))

    def image(self) -> bytes:
        area = min(max(1e4, self._log_normal(640 * 480, 0.9)), 4e6)
        width = round(math.sqrt(area * self._log_normal(1.16, 0.35)))
        height, file = round(area / width), io.BytesIO()
        (kind,) = self._random.choices(list(_IMAGE_SHARES), list(_IMAGE_SHARES.values()))
        if kind == "page":
            page = Image.new("RGB", (width, height), "white")
            lines = [self.words(width / 40) for _ in range(height // 18)]
            ImageDraw.Draw(page).multiline_text((10, 10), "\n".join(lines), fill="black", font_size=14)
            page.save(file, "PNG")
        else:
            self._photo(width, height).save(file, **_PHOTO_FORMATS[kind])
        return file.getvalue()

    def write_chats(self, folder: Path, count: int, median_words: int, images: list[bytes]) -> None:
        def row() -> dict[str, Any]:
            (number,) = self._random.choices([1, 2, 4], [8, 1, 1]) if images else (0,)
            answers = [self.words(self._log_normal(median_words, 1.1)) for _ in range(self._random.randint(1, 2))]
            return {
                "images": [{"bytes": image} for image in self._random.sample(images, number)],
                "texts": [{"user": self.words(8), "assistant": answer} for answer in answers],
            }

        folder.mkdir(parents=True, exist_ok=True)
        texts = pa.list_(pa.struct({"user": pa.string(), "assistant": pa.string()}))
        schema = pa.schema({"images": _IMAGES_COLUMN, "texts": texts})
        for number in range(_FILES):
            table = pa.Table.from_pylist([row() for _ in range(count // _FILES)], schema)
            pq.write_table(table, folder / f"{number:05d}.parquet", row_group_size=100, use_dictionary=False)

    def write_video_chats(self, folder: Path, count: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(_CLIPS):
            self._write_clip(folder / f"{number}.mp4", seconds=10 * (1 + number % 4))
        lines = []
        for number in range(count):
            turns = [{"from": "human", "value": f"<video>\n{self.words(8)}"}, {"from": "gpt", "value": self.words(60)}]
            lines.append(json.dumps({"id": number, "video": f"{number % _CLIPS}.mp4", "conversations": turns}) + "\n")
        (folder / "chats.jsonl").write_text("".join(lines), encoding="utf-8")

    def _write_clip(self, path: Path, seconds: int) -> None:
        """A camera sways over one photograph, while a small one crosses the frame."""
        scene, inset = np.asarray(self._photo(2 * _WIDTH, 2 * _HEIGHT)), np.asarray(self._photo(160, 120))
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", rate=_FPS, options={"preset": "veryfast"})
            stream.height, stream.width = _HEIGHT, _WIDTH
            for tick in range(seconds * _FPS):
                top, left = (
                    int(side * (1 + math.sin(tick / pace)) / 2) for side, pace in ((_HEIGHT, 45), (_WIDTH, 70))
                )
                frame, across = scene[top : top + _HEIGHT, left : left + _WIDTH].copy(), 3 * tick % (_WIDTH - 160)
                frame[100:220, across : across + 160] = inset
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())

    def _photo(self, width: int, height: int) -> Image.Image:
        return self._random.choice(self._photos).resize((width, height), Image.Resampling.LANCZOS)

    def _log_normal(self, median: float, sigma: float) -> float:
        return self._random.lognormvariate(math.log(median), sigma)
