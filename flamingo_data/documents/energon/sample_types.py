"""The four sample types, each with the layout of members that it becomes."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, Union

import numpy as np
from PIL import Image

from flamingo_data.common.checks import as_list
from flamingo_data.common.limits import Limits
from flamingo_data.documents.energon.fields import FieldMap, ParsedMembers, SampleLoader, Unread
from flamingo_data.errors import BadSample
from flamingo_data.text.parsing import parse_text

_Fields = dict[str, Any]
#: Every image is named `jpg`, since decoding goes by its first bytes. A text names a member that is still unread.
_Layout = dict[str, Union[bytes, str]]


class SampleType(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]
    layout: Callable[[_Fields, ParsedMembers], _Layout]
    #: Fields that no built-in task reads, and that a sample may lack.
    unread: tuple[str, ...] = ()


class Translator:
    def __init__(self, type_name: str, fields: FieldMap | SampleLoader) -> None:
        self._type_name, self._fields = type_name, fields

    def fingerprint(self) -> str:
        return f"{self._type_name} {self._fields.fingerprint()}"

    def __call__(self, key: str, members: Mapping[str, bytes], limits: Limits) -> _Layout:
        parsed, sample_type = ParsedMembers(key, members, limits), SAMPLE_TYPES[self._type_name]
        fields = self._fields(parsed)
        if missing := [name for name in sample_type.required if name not in fields]:
            raise BadSample("missing_field", f"the sample_loader returned no {missing[0]}")
        return sample_type.layout(fields, parsed)


def _captioning(fields: _Fields, members: ParsedMembers) -> _Layout:
    caption = _plain(fields["caption"], members)
    if not isinstance(caption, str):
        raise BadSample("malformed_field", f"caption is a {type(caption).__name__}, and not text")
    return {"jpg": _image(fields["image"], members), "txt": caption.encode(errors="surrogatepass")}


def _vqa(fields: _Fields, members: ParsedMembers) -> _Layout:
    question = {name: _plain(fields.get(name), members) for name in ("context", "answers", "answer_weights")}
    return {"jpg": _image(fields["image"], members), "json": _json(question)}


def _interleaved(fields: _Fields, members: ParsedMembers) -> _Layout:
    images: _Layout = {}
    document: dict[str, list[str | None]] = {"texts": [], "images": []}
    for item in as_list(fields["sequence"]):
        is_text = isinstance(item, str) and _named_member(item, members) is None
        suffix = f"{len(images)}.jpg"
        if not is_text:
            images[suffix] = _image(item, members)
        document["texts"].append(item if is_text else None)
        document["images"].append(None if is_text else suffix)
    return {"json": _json(document), **images}


def _similarity_interleaved(fields: _Fields, members: ParsedMembers) -> _Layout:
    images = {f"{number}.jpg": _image(image, members) for number, image in enumerate(as_list(fields["images"]))}
    document = {
        "texts": as_list(_plain(fields["texts"], members)),
        "images": list(images),
        "matched_text_indices": as_list(_plain(fields.get("matched_text_indices"), members)),
    }
    return {"json": _json(document), **images, **_other_media(fields)}


def _other_media(fields: _Fields) -> _Layout:
    """As members, so that a reader reports them, and `ignore` can name them."""
    layout: _Layout = {}
    for name, suffix in (("audio", "wav"), ("video", "mp4")):
        for number, item in enumerate(each for each in as_list(fields.get(name)) if each is not None):
            held = item if isinstance(item, bytes) else b""  # What a sample_loader has decoded is no file any more.
            layout[f"{name}.{number}.{suffix}"] = item.suffix if isinstance(item, Unread) else held
    return layout


SAMPLE_TYPES = {
    "CaptioningSample": SampleType(("image", "caption"), (), _captioning),
    "VQASample": SampleType(("image", "context"), ("answers", "answer_weights"), _vqa),
    "InterleavedSample": SampleType(("sequence",), (), _interleaved),
    "SimilarityInterleavedSample": SampleType(
        ("images", "texts"),
        ("matched_text_indices",),
        _similarity_interleaved,
        unread=("similarity_matrix", "audio", "video"),
    ),
}


def _plain(value: Any, members: ParsedMembers) -> Any:
    if isinstance(value, (bytes, Unread)):
        return parse_text(members.stored[value.suffix] if isinstance(value, Unread) else value, members.limits)
    return value.tolist() if hasattr(value, "tolist") else value


def _json(value: Any) -> bytes:
    try:
        return json.dumps(value).encode()
    except (TypeError, ValueError) as error:
        raise BadSample("malformed_field", str(error)) from None


def _named_member(name: str, members: ParsedMembers) -> str | None:
    """A JSON list cannot hold an image, so it names one: `0.jpg`, or `KEY.0.jpg`. A word such as `jpg` is text."""
    if "." not in name:
        return None
    suffix = name.removeprefix(f"{members.key}.").removeprefix(f"{members.key.rpartition('/')[2]}.")
    # The name as it is comes first, since with the key 0, `0.jpg` could also mean the member `jpg`.
    return next((each.suffix for each in map(members.get, (name, suffix)) if isinstance(each, Unread)), None)


def _image(value: Any, members: ParsedMembers) -> bytes | str:
    if isinstance(value, str):
        if (stored := _named_member(value, members)) is None:
            raise BadSample("missing_image", f"it has no member {value!r:.100}")
        return stored
    if isinstance(value, (bytes, Unread)):
        return value.suffix if isinstance(value, Unread) else value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] == 3:
        value = Image.fromarray(value)
    if not isinstance(value, Image.Image):
        raise BadSample("malformed_field", f"a {type(value).__name__} stands where an image belongs")
    buffer = io.BytesIO()
    try:
        value.save(buffer, "TIFF")  # Lossless, and not compressed.
    except Exception as error:  # Pillow decodes only now, and raises nearly every built-in type on damaged input.
        raise BadSample("corrupt_image", str(error)) from None
    return buffer.getvalue()
