"""Scenes as LAION captions and MMC4 documents. Each shard has one spoilt sample, so that skip counts show."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator

from flamingo_data.common.randomness import permutation, uniform
from flamingo_data.tools.demo.scenes import COLOURS, PLACES, SHAPES, TIMES, Scene, pick
from flamingo_data.tools.writing.writer import RawSample

SHARDS = 4
CAPTIONS_PER_SHARD = 64
DOCUMENTS_PER_SHARD = 24

_SPOILT_PLACE = 5
_OPENINGS = ("Pictures from our trip.", "Some pages of a sketchbook.", "Here is what we saw this week.")
_SENTENCES = ("We saw a {}.", "There was a {}.", "This one shows a {}.", "Look at the {}.")
_ASIDES = ("It took a while to draw.", "We liked that one.", "Then we walked on.")
_CLOSINGS = ("Thanks for reading.", "More will follow soon.", "That is all for today.")
_NOT_AN_IMAGE = b"<html>404 Not Found</html>\n" * 500


def captions(shard: int) -> Iterator[RawSample]:
    for place in range(CAPTIONS_PER_SHARD):
        key = f"{shard:05d}{place:04d}"
        scene = Scene.named(key)
        members = {"jpg": scene.jpeg(), "txt": f"A {scene}.".encode()}
        if place == _SPOILT_PLACE:
            jpg, txt = members["jpg"], members["txt"]
            members = [{"jpg": jpg}, {"jpg": _NOT_AN_IMAGE, "txt": txt}, {"jpg": jpg, "txt": b" "}, {"txt": txt}][shard]
        yield key, members


def documents(shard: int) -> Iterator[RawSample]:
    for place in range(DOCUMENTS_PER_SHARD):
        key = f"page-{shard}-{place:02d}"
        defect = ("unrelated", "cut short", "no downloads", "unrelated")[shard] if place == _SPOILT_PLACE else None
        data = _document(key, defect)
        yield key, {"json": data[: len(data) // 2] if defect == "cut short" else data}


def _document(key: str, defect: str | None) -> bytes:
    scenes = [Scene.named(f"{key}-{number}") for number in range(pick((1, 2, 2, 3, 3, 4), key, "images"))]
    sentences, about = [pick(_OPENINGS, key, "opening")], []
    for scene in scenes:
        about.append(len(sentences))
        sentences.append(pick(_SENTENCES, scene.name, "sentence").format(scene))
        if uniform("demo", scene.name, "has aside") < 0.3:
            sentences.append(pick(_ASIDES, scene.name, "aside"))
    sentences.append(pick(_CLOSINGS, key, "closing"))

    images, matrix = [], []
    for number in permutation(len(scenes), "demo", key).tolist():  # As in MMC4, they are not in the text's order.
        scene, match = scenes[number], None if defect == "unrelated" else about[number]
        pixels = {} if defect == "no downloads" else {"image_base64": base64.b64encode(scene.jpeg()).decode()}
        images.append({"image_name": f"{scene.name}.jpg", **pixels})
        matrix.append([_similarity(scene, sentence, sentence == match) for sentence in range(len(sentences))])
    return json.dumps({"text_list": sentences, "image_info": images, "similarity_matrix": matrix}).encode()


def _similarity(scene: Scene, sentence: int, describes_it: bool) -> float:
    """Made up, on either side of OpenFlamingo's threshold of 0.24."""
    return round((0.26 if describes_it else 0.08) + 0.12 * uniform("demo", scene.name, "similarity", sentence), 3)


def phrases() -> list[str]:
    """Every word of the data."""
    sentences = [sentence.format("") for sentence in _SENTENCES]
    return ["A", *COLOURS, *SHAPES, "above", *PLACES, *TIMES, *_OPENINGS, *sentences, *_ASIDES, *_CLOSINGS]
