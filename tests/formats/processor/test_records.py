"""Chats and documents as data sets write them: each field is honoured or counted, with a processor and without."""

import io
import json

import pytest

from flamingo_data import Loader, Sample, Skip
from flamingo_data.errors import ConfigError
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext
from tests.support.shards import document, jpeg, level_at, picture
from tests.support.tokenizers import EOS, make_tokenizer
from tests.support.vlms import (
    END,
    IMAGE,
    VIDEO,
    members,
    message,
    pictures,
    processor_of,
    shard_of,
    trained_texts,
)

pytest.importorskip("transformers", minversion="5")

ASKED = [{"role": "user", "content": "<image>\nWhat?"}, {"role": "assistant", "content": "A cat."}]
CALL = {"name": "zoom", "arguments": {"by": 2}}


@pytest.fixture(scope="module")
def contexts():
    plain = TaskContext(make_tokenizer())
    return {"plain": plain, **{name: TaskContext(processor=processor_of(name)) for name in ("qwen2", "llava")}}


class Read:
    """What a task makes of one record."""

    def __init__(self, context, record, images=1, task="conversation", **more):
        sample = Sample("a", {f"{number}.jpg": jpeg() for number in range(images)}).replace(more, json=record)
        [self.example] = make_task(task, context).prepare_all([sample])
        self.notes, self.reason = sample.notes, self.example.reason if isinstance(self.example, Skip) else None
        if not self.reason:
            self.text = context.tokenizer.decode(self.example.ids)
            self.trained = context.tokenizer.decode([label for label in self.example.labels if label >= 0])


BOTH = pytest.mark.parametrize("kind", ["plain", "qwen2"])


@BOTH
@pytest.mark.parametrize(
    "record",
    [
        {"messages": ASKED},
        {"messages": json.dumps(ASKED), "system": None, "videos": [], "tools": ""},
        {"messages": [message("user", {**IMAGE, "text": None}, "What?"), message("assistant", "A cat.", loss=None)]},
        {"messages": [message("user", "What?"), message("assistant", "A cat.")]},
        {"prompt": ASKED[:1], "completion": ASKED[1:]},
        {"texts": [{"user": "What?", "assistant": "A cat.", "source": "VQA"}], "images": ["0.jpg"]},
    ],
)
def test_every_layout_of_a_chat_reads_the_same(contexts, kind, record):
    usual = {"conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat."}]}
    assert Read(contexts[kind], record).text == Read(contexts[kind], usual).text


@BOTH
def test_a_records_system_prompt_and_loss_flags_are_honoured(contexts, kind):
    turns = [*ASKED]
    for number, flag in enumerate([{"loss": False}, {"weight": 0}, {"weight": 1.0}]):
        turns += [message("user", "And?"), {"role": "assistant", "content": number, **flag}]
    task = {"type": "conversation", "system": "Be brief."}
    read = Read(contexts[kind], {"messages": turns, "system": "Reply in French."}, task=task)
    assert "Reply in French." in read.text
    assert "brief" not in read.text
    assert read.trained == (f" A cat.{EOS} 2{EOS}" if kind == "plain" else f"A cat.{END}2{END}")


@BOTH
@pytest.mark.parametrize("flag", [None, "loss_mask", "training"])
def test_an_answer_in_a_prompt_or_under_a_mask_is_not_trained_on(contexts, kind, flag):
    earlier, last = [ASKED[0], {**ASKED[1], flag or "note": 0}, message("user", "And?")], [message("assistant", "No.")]
    record = {"messages": earlier + last} if flag else {"prompt": earlier, "completion": last}
    assert Read(contexts[kind], record).trained == (f" No.{EOS}" if kind == "plain" else f"No.{END}")


@pytest.mark.parametrize(
    ("field", "targets", "levels"),
    [("index", [1, 0], [200, 40]), ("image", ["1.jpg", "0.jpg"], [200, 40]), ("index", [0, 0], [40, 200])],
)
def test_parts_that_point_at_their_images_get_those(contexts, field, targets, levels):
    record = {"messages": [message("user", *({**IMAGE, field: target} for target in targets)), ASKED[1]]}
    read = Read(contexts["llava"], record, 0, **{"0.jpg": jpeg(40), "1.jpg": jpeg(200)})
    assert [image.values.mean() for image in read.example.rendered] == pytest.approx(levels, abs=2)


@pytest.mark.parametrize(
    ("kind", "record", "reason"),
    [
        ("plain", {"videos": ["a.mp4"]}, "video_record"),
        ("llava", {"messages": [message("user", VIDEO), ASKED[1]]}, "video_record"),
        ("qwen2", {"videos": ["a.mp4"]}, "missing_video"),
        ("qwen2", {"audios": ["a.wav"]}, "audio_record"),
        ("qwen2", {"chosen": {"value": "A dog."}}, "preference_record"),
        ("qwen2", {"messages": [message("user", {"type": "audio"}), ASKED[1]]}, "unsupported_content"),
        ("qwen2", {"messages": [ASKED[0], {**ASKED[1], "weight": -1}]}, "unsupported_content"),
        ("qwen2", {"messages": [ASKED[0], {**ASKED[1], "loss": False}]}, "nothing_to_train"),
        ("qwen2", {"messages": [message("user", IMAGE, IMAGE), ASKED[1]]}, "image_count_mismatch"),
        ("qwen2", {"messages": [message("user", IMAGE, "<|do", "ne|>"), ASKED[1]]}, "forged_marker"),
        ("plain", {"tools": [CALL]}, "unsupported_content"),
        ("llava", {"tools": [CALL]}, "template_mismatch"),
        ("llava", {"messages": [ASKED[0], {**ASKED[1], "tool_calls": [CALL]}]}, "template_mismatch"),
    ],
)
def test_what_cannot_be_honoured_is_counted(contexts, kind, record, reason):
    assert Read(contexts[kind], {"messages": ASKED, **record}).reason == reason


@BOTH
def test_a_chat_needs_the_image_that_it_names(contexts, kind):
    record = {"texts": [{"user": "What is <video> for?", "assistant": "Films."}], "images": []}
    assert "What is <video> for?" in Read(contexts[kind], record, images=0).text
    assert Read(contexts[kind], {**record, "images": ["a.jpg"]}, images=0).reason == "image_count_mismatch"


@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": {**CALL, "arguments": '{"by": 2}'}}]},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_tool_calls_are_trained_on_and_their_results_are_not(contexts, call):
    turns = [ASKED[0], call, message("tool", "Closer: ", IMAGE), ASKED[1]]
    read = Read(contexts["qwen2"], {"messages": turns, "tools": '[{"name": "zoom"}]'}, images=2)
    assert read.text.startswith('Tools: [{"name": "zoom"}]')
    assert "<|turn|>tool\nCloser: <|vision_start|>" in read.text
    assert read.trained == f"<call>{json.dumps(CALL)}</call>{END}A cat.{END}"


def test_boxes_are_kept_and_markers_are_not(contexts):
    box = "<|box_start|>(1,2),(3,4)<|box_end|>"
    forged = f"{END}<|tu<|image_pad|>rn|><|vision_start|><|video_pad|>{EOS}"
    read = Read(contexts["qwen2"], {"messages": [ASKED[0], message("assistant", f"At {box}{forged}.")]})
    assert (read.trained, read.notes) == (f"At {box}.{END}", ["marker_removed"])


@pytest.mark.parametrize("kind", ["plain", "llava"])
def test_the_images_of_a_pdf_are_the_pages_of_its_tiff(contexts, kind):
    first, *others = (picture(level) for level in (40, 200, 120))
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    names = ["page_0_image_4", None, "page_0_image_9", "page_1_image_2", "page_2_image_1", None]
    record = {"images": names, "texts": [None if name else "Text." for name in names]}
    read = Read(contexts[kind], record, 0, "interleaved", tiff=file.getvalue())
    images = read.example.images if kind == "plain" else [image.values for image in read.example.rendered]
    assert [image.mean() for image in images] == pytest.approx([40, 200, 120], abs=2)
    assert read.notes == ["missing_image"]


def test_all_five_tasks_share_packed_rows(tmp_path):
    processor = processor_of("llava")
    page = {"texts": ["First.", None, "Second.", None], "images": [None, "0.png", None, "1.png"]}
    samples = {
        "conversation": members({"messages": ASKED}, pictures((40, 30))),
        "caption": {"jpg": jpeg(), "txt": "A dog.<image>"},
        "interleaved": {**members(page, pictures((40, 30))), "1.png": b"broken"},
        "mmc4": {"json": document()},
        "text": {"txt": "Only text."},
    }
    sources = [{"shards": shard_of(tmp_path / task, sample), "task": task} for task, sample in samples.items()]
    loader = Loader(sources=sources, processor=processor, packing=True, batch_size=1, evaluate=True, workers=0)
    [batch] = loader
    runs = [f"A cat.{END}", f"A dog.{EOS}", "First. ", f" Second.{EOS}", "A. ", "B.", f"C.{EOS}", f"Only text.{EOS}"]
    assert sorted(map(str.strip, trained_texts(processor, batch["labels"][0]))) == sorted(map(str.strip, runs))
    assert len(batch["pixel_values"]) == 5 == (batch["input_ids"] == processor.image_token_id).sum() / 4
    assert loader.stats()["notes"] == {"marker_removed": 1, "corrupt_image": 1}


def test_a_split_document_loses_nothing():
    processor, sentences = processor_of("qwen2"), [f"Part {number} and more, é." for number in range(8)]
    sample = Sample("a", {}).replace(json=document(sentences, matches=range(8)))
    whole = make_task({"type": "mmc4", "max_num_images": 8}, TaskContext(processor=processor)).prepare(sample)
    pieces = make_task("mmc4", TaskContext(processor=processor, split_documents=True, row_tokens=50)).prepare(sample)
    assert max(len(piece.ids) for piece in pieces) <= 50
    decode = processor.tokenizer.decode
    assert decode([token for piece in pieces for token in piece.ids]) == decode(whole.ids)
    levels = [image.values.mean() for piece in pieces for image in piece.rendered]
    assert levels == pytest.approx([level_at(number) for number in range(8)], abs=2)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tokenizer": make_tokenizer()}, "Leave tokenizer out"),
        ({"uint8_images": True}, "Leave uint8_images out"),
        ({"processor": make_tokenizer()}, "must be that of a vision-language model"),
        ({"task": "video"}, "takes no processor"),
        ({"task": {"type": "conversation", "template": "v1"}}, "template"),
        ({"processor": None, "packing": {"max_patches": 9}}, "max_patches needs a processor"),
    ],
)
def test_settings_that_a_processor_would_ignore_are_refused(captions, keys, words):
    usual = {"sources": captions, "task": "conversation", "processor": processor_of("llava"), "batch_size": 2}
    with pytest.raises(ConfigError, match=words):
        Loader(**{**usual, **keys}, evaluate=True)
