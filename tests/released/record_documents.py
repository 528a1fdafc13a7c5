"""Wrote tests/fixtures/released_2, with the code of release 0.1.0: python -m tests.released.record_documents

Recording again with later code would pin that code instead. To add a case, run this on a checkout of the release.
"""

import io
import json
import tempfile
from pathlib import Path

import av
import numpy as np
from PIL import Image

from tests.released.data import COLOUR_STEP, unpack
from tests.released.documents import BATCHES, CASES, DOCUMENTS, STOPS, make_loader, steps
from tests.released.record import draw, words, write_shards
from tests.support.vlms import make_processor

SIZES = [(32, 32), (24, 60), (70, 40), (20, 20), (48, 96)]


def pixels(height, width):
    """A colour for each quarter, so that a flip or a tile in the wrong place shows."""
    quarters = np.array([draw.randrange(8) * COLOUR_STEP for _ in range(12)], np.uint8).reshape(2, 2, 3)
    return quarters.repeat(height // 2, 0).repeat(width // 2, 1)


def image(kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels(*draw.choice(SIZES))).save(file, kind)
    return file.getvalue()


def images(count, fault=None):
    """The first may have no header, or a sound header and no pixels."""
    files = [image() for _ in range(count)]
    if files and fault:
        files[0] = {"header": b"no image", "pixels": files[0][:50]}[fault]
    return {f"{number}.png": file for number, file in enumerate(files)}


def photo(number):
    members = {"jpg": image("JPEG")} if number % 3 == 0 else {"png": image()[: 50 if number == 7 else None]}
    return {**members, "txt": b" " if number == 4 else words(2, 14).encode()}


def text(number):
    content = " " if number == 6 else words(2, 8) if number % 2 else words(12, 50)
    return {"json": json.dumps({"text": content}).encode()} if number % 4 == 3 else {"txt": content.encode()}


def dialogue(number):
    count, texts = number % 3, [words(2, 5) for _ in range(2 * draw.randint(1, 3))]
    if number % 2:
        texts[0] = "<image>\n" * count + texts[0]
        turns = [{"from": role, "value": said} for role, said in zip(["human", "gpt"] * 3, texts)]
        record = {"conversations": turns}
    else:
        turns = [{"role": role, "content": said} for role, said in zip(["user", "assistant"] * 3, texts)]
        turns[-2]["content"] = [*[{"type": "image"}] * count, {"type": "text", "text": texts[-2]}]
        record = {"messages": [{"role": "system", "content": words(2, 3)}] * (number % 4 == 0) + turns}
    return {**images(count, {5: "header", 10: "pixels"}.get(number)), "json": json.dumps(record).encode()}


def page(number):
    files = images(number % 5, {3: "header", 7: "pixels"}.get(number))
    texts = [f"{words(3, 9)}." for _ in range(draw.randint(len(files) + 1, 6))]
    places = sorted(draw.sample(range(len(texts)), len(files)))
    if number % 3 == 2:
        record = {"texts": texts, "images": list(files), "matched_text_indices": places}
    else:
        names = [None] * len(texts)
        for place, name in reversed(list(zip(places, files))):
            texts.insert(place, None)
            names.insert(place, name)
        record = {"texts": texts, "images": names}
    return {**files, "json": json.dumps(record).encode()}


def clip():
    height, width = draw.choice([(32, 48), (48, 32)])
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=draw.choice([2, 10]), height=height, width=width, pix_fmt="bgr0")
        for _ in range(draw.randint(3, 8)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels(height, width), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def film(number):
    if number % 5 == 4:
        return dialogue(number)
    with_image = number % 4 == 1
    asked = "<video>\n" + "<image>\n" * with_image + words(2, 4)
    turns = [{"from": "human", "value": asked}, {"from": "gpt", "value": words(2, 12)}]
    files = {"mkv": b"no clip" if number == 6 else clip(), **images(with_image)}
    return {**files, "json": json.dumps({"conversations": turns}).encode()}


def write_inputs():
    for name, make in {"photos": photo, "texts": text, "dialogues": dialogue, "pages": page, "films": film}.items():
        write_shards(name, name[:2], make, [9, 8], fixtures=DOCUMENTS)
    for name in {keys["processor"] for keys in CASES.values() if "processor" in keys}:
        make_processor(name).save_pretrained(folder := DOCUMENTS / "processors" / name)
        for file in folder.glob("*.json"):
            file.write_text(json.dumps(json.loads(file.read_bytes())) + "\n")


def record(data, name):
    """One run without a break. States are taken on the way."""
    with make_loader(data, name) as loader:
        states, taken = [loader.state_dict()], []
        for step in steps(loader, name, BATCHES):
            if "packing" in CASES[name]:
                step.pop("attention_mask", None)  # No model may be given it.
            taken.append(step)
            if len(taken) in STOPS:
                states.append(loader.state_dict())
        print(name, [step["step"] for step in taken], {part: loader.stats()[part] for part in ("skipped", "notes")})
    states, taken = (",\n".join(map(json.dumps, items)) for items in (states, taken))
    return f'{{"states": [\n{states}\n], "steps": [\n{taken}\n]}}\n'


if __name__ == "__main__":
    if not DOCUMENTS.exists():
        write_inputs()
    (DOCUMENTS / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        data = unpack(unpack(Path(scratch)), DOCUMENTS)
        for name in CASES:
            if not (path := DOCUMENTS / "runs" / f"{name}.json").exists():
                path.write_text(record(data, name))
