import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flamingo_data import Loader, Sample, Skip
from flamingo_data.tasks.context import TaskContext
from tests.support.chats import task_of
from tests.support.commands import put
from tests.support.tokenizers import BOS, EOS, make_tokenizer

WITH_BOS = make_tokenizer(bos=True)
WHOLE, SPLIT = (task_of("text", TaskContext(WITH_BOS, split_documents=split), max_tokens=6) for split in (False, True))


def sample(text):
    return Sample("key", {"txt": text.encode()})


def test_eos_marks_only_the_true_end_and_markers_stay_out():
    short, long = sample(f" cat<image>{EOS} dog"), sample(" cat" * 50)
    example = WHOLE.prepare(short)
    assert (WITH_BOS.decode(example.ids), example.labels, short.notes) == (f"{BOS} cat dog{EOS}", example.ids, [])
    assert (WITH_BOS.decode(WHOLE.prepare(long).ids), long.notes) == (BOS + " cat" * 5, ["truncated"])


@given(st.integers(1, 30))
def test_a_split_document_loses_nothing(words):
    pieces = [piece.ids for piece in SPLIT.prepare(sample(" cat" * words))]
    assert all(3 <= len(ids) <= 6 and ids[0] == WITH_BOS.bos_token_id for ids in pieces)
    assert WITH_BOS.decode([token for ids in pieces for token in ids[1:]]) == " cat" * words + EOS


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"txt": b" <image>\n"}, "empty_text"),
        ({"json": b'{"body": "a"}'}, "no_text.*body"),
        ({"json": b'{"text": 1984}'}, "no_text.*holds 1984"),
        ({"jpg": b""}, "no_text"),
    ],
)
def test_a_sample_without_text_is_skipped(members, message):
    with pytest.raises(Skip, match=message):
        WHOLE.prepare(Sample("key", members))


@pytest.mark.parametrize("with_captions", [False, True])
def test_it_packs_alone_and_with_captions(tmp_path, tokenizer, captions, with_captions):
    lines = (json.dumps({"id": f"text{number}", "text": " dog" * (3 + 9 * number)}) for number in range(12))
    sources = [{"shards": put(tmp_path / "a.jsonl", "\n".join(lines)), "task": {"type": "text", "max_tokens": 48}}]
    sources += [{"shards": captions, "task": "caption"}] * with_captions
    sizes = {"batch_size": 4, "batches_per_epoch": 16, "lanes": 1, "workers": 0, "image_processor": {"size": 16}}
    kinds, markers = set(), tokenizer.convert_tokens_to_ids("<image>")
    with Loader(sources=sources, tokenizer=tokenizer, packing={"split_documents": True}, **sizes) as loader:
        for batch in loader:
            for keys, ids, images in zip(batch["keys"], batch["input_ids"], batch["num_images"]):
                is_text = [key.startswith("text") for key in keys]
                assert (len(ids), images, (ids == markers).sum()) == (48, is_text.count(False), images)
                kinds.add(frozenset(is_text))
        assert "truncated" not in loader.stats()["notes"]
    assert (frozenset([True, False]) in kinds) == with_captions
    assert any(True in kind for kind in kinds)
