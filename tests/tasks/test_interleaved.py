"""Matched documents and OBELICS sequences, in both formats."""

import random

import numpy as np
import pytest

from flamingo_data.errors import ConfigError
from flamingo_data.task import Sample
from tests.support.chats import (
    KINDS,
    collated,
    context,
    decode,
    members,
    page,
    picture,
    reason,
    shades,
    task_of,
    trained,
)
from tests.support.shards import document, large_jpeg, level_at


@pytest.fixture(scope="module")
def neva():
    return task_of("interleaved", context(), format="neva")


@pytest.fixture(scope="module")
def chunks():
    return task_of("interleaved", context())


def matched(texts, indices, *images):
    return Sample("k", members({"texts": texts, "matched_text_indices": indices}, *images))


def sequence(*items):
    return Sample("k", page(*items))


def read(task, sample):
    example = task.prepare(sample)
    return decode(task, example.ids), shades(example)


@pytest.mark.parametrize("kind", KINDS)
def test_images_go_before_their_sentences_and_eos_is_an_id(kind):
    task = task_of("interleaved", context(kind), format="neva")
    example = task.prepare(matched(["A.", "B."], [1, 0], 10, 20))
    assert example.ids == [*task.format.encoder.tokenizer("<image>A.<image>B.")["input_ids"], 2]
    assert shades(example) == [20, 10]


def test_the_first_six_matched_images_are_kept_and_then_sorted(neva):
    sample = matched(["A.", " B.", "C.", "D."], [3, 1, 1, 3, 3, 1, 0], 1, 2, 3, 4, 5, 6, b"never decoded")
    assert read(neva, sample) == ("A.<image><image><image>B. C.<image><image><image>D.</s>", [2, 3, 6, 1, 4, 5])
    assert sample.notes == ["too_many_images"]


def test_a_sequence_is_joined_with_spaces_and_trains_on_all_text(neva):
    example = neva.prepare(sequence(10, "A.", 20, 30, "B.", "C."))
    assert decode(neva, example.ids) == "<image> A. <image> <image> B. C."
    assert trained(neva, example) == [" A. ", " ", " B. C."]


def test_capping_prefers_images_between_texts_and_keeps_their_order():
    task = task_of("interleaved", context(), format="neva", max_images=3)
    sample = sequence(1, 2, "A", 3, 4, 5, "B", 6, "C", 7)
    assert read(task, sample) == ("<image> A <image> B <image> C", [2, 3, 6])
    assert read(task, sequence(1, 2, 3, "A", 4)) == ("<image> <image> <image> A", [1, 2, 3])
    assert read(task, sequence(1, 2, "A", 3)) == ("<image> <image> A <image>", [1, 2, 3])


@pytest.mark.parametrize("format", ["neva", "openflamingo"])
def test_image_k_always_belongs_to_placeholder_k(format):
    draw, shared = random.Random(0), context()
    for _ in range(30):
        task = task_of(
            "interleaved", shared, format=format, max_images=draw.randint(1, 6), max_tokens=draw.randint(20, 90)
        )
        items = [0, "0", *(shade if draw.random() < 0.6 else str(shade) for shade in range(1, 20))]
        text, images = read(task, sequence(*items))
        words = text.replace("<|endofchunk|>", " ").replace("</s>", "").replace("<image>", " <image> ").split()
        rest = iter(images)
        order = [next(rest) if word == "<image>" else int(word) for word in words[:-1]]
        assert order == sorted(order)
        assert words.count("<image>") == len(images) <= task.example_budget.images


def test_the_chunk_format_equals_the_mmc4_tasks(chunks):
    texts, files = ["Before.", "A cat.", "More.", "Two dogs."], [large_jpeg(level_at(at)) for at in (3, 1)]
    theirs = task_of("mmc4", context(), flip_probability=0).prepare(Sample("k", members(document(texts, (3, 1)))))
    for sample in (
        matched(texts, [3, 1], *files),
        sequence("Before.", files[1], "A cat. More.", files[0], "Two dogs."),
    ):
        ours = chunks.prepare(sample)
        assert (ours.ids, ours.labels) == (theirs.ids, theirs.labels)
        assert np.array_equal(ours.images, theirs.images)


def test_a_document_without_images(neva, chunks):
    assert read(neva, matched(["A.", "B."], None)) == ("A. B.</s>", [])
    assert read(neva, sequence("A.", "B.")) == ("A. B.", [])
    assert reason(chunks, matched(["A."], [])) == "nothing_to_train"


def test_batches_are_padded_to_six_images(neva):
    batch = collated(neva, [neva.prepare(sequence("A.", 200)), neva.prepare(sequence("B. C."))])
    assert batch["images"].shape == (2, 6, 1, 3, 28, 28)
    assert batch["num_images"].tolist() == batch["images"].flatten(2).any(2).sum(1).tolist() == [1, 0]


def test_a_boundary_paragraph_becomes_eos_and_typed_markers_go(neva):
    mark = "END_OF_DOCUMENT_TOKEN_TO_BE_REPLACED"
    sample = sequence(f"A.\n\n{mark}\n\nB<image></s> {mark}", 9)
    assert read(neva, sample) == (f"A.</s>B {mark} <image>", [9])


@pytest.mark.parametrize("format", ["neva", "openflamingo"])
def test_a_broken_image_gives_its_place_to_the_next(format):
    task = task_of("interleaved", context(), format=format, max_images=2)
    files = page("Z.", b"junk", "A.", 1, "B.", 2, "C.", 3, "D.")
    del files["1.png"]
    sample = Sample("k", files)
    assert read(task, sample) == read(task, sequence("Z.", "A.", "B.", 2, "C.", 3, "D."))
    assert sorted(sample.notes) == ["corrupt_image", "missing_image"]


@pytest.mark.parametrize(
    ("sample", "why"),
    [
        (matched(["A."], None, 9), "missing_indices"),
        (matched(["A."], [0], 9, 9), "missing_indices"),
        *[(matched(["A.", "B."], [index], 9), "index_out_of_range") for index in (2, -1, 0.5, "0", None, True)],
        (matched(["A."], [float("nan")], 9), "index_out_of_range"),
        (matched(["A."], [0]), "missing_image"),
        (matched([" "], [0], 9), "no_text"),
        (matched("A.", [0], 9), "malformed_document"),
        (sequence(9), "no_text"),
        (sequence(b"junk", "A."), "corrupt_image"),
        (sequence(9, "\ud800"), "invalid_text"),
        (Sample("k", members({"texts": ["A.", None], "images": [None]})), "malformed_document"),
        (Sample("k", members({"texts": ["A.", None], "images": ["0.png", "0.png"]}, 9)), "malformed_document"),
        (Sample("k", members({"texts": [None, "A."], "images": ["https://example.org/a.jpg", None]})), "missing_image"),
        (Sample("k", members([])), "malformed_document"),
        (Sample("k", {"jpg": picture(9)}), "no_json"),
    ],
)
def test_bad_input_is_a_skip_with_a_reason(neva, chunks, sample, why):
    assert reason(neva, sample) == reason(chunks, sample) == why
    assert neva.advice({why: 1})


def test_truncation_drops_an_image_that_does_not_fit_whole():
    task = task_of("interleaved", context(), format="neva", placeholder={"patch_size": 7}, max_tokens=30)
    sample = sequence(10, "A.", b"never decoded", "B.")
    assert read(task, sample) == ("<extra_id_4>" + "<extra_id_3>" * 14 + "<extra_id_5> A. ", [10])
    assert sample.notes == ["truncated"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"format": "neva"}, {"format": "neva", "placeholder": {"patch_size": 14}}])
def test_splitting_loses_no_image_and_no_text(options, kind):
    task = task_of("interleaved", context(kind, split_documents=True), max_tokens=24, max_images=2, **options)
    sample = sequence(*(item for shade in range(9) for item in (shade, "A cat on a mat." * (shade % 3 + 1))))
    pieces = task.prepare(sample)
    assert [shade for piece in pieces for shade in shades(piece)] == list(range(9))
    text = "".join(task.format.encoder.tokenizer.decode(piece.ids, skip_special_tokens=True) for piece in pieces)
    assert text.replace(" ", "") == "Acatonamat." * 18
    first, last = task.format.placeholders.ids_at(224, 224)[0], task.format.placeholders.ids_at(224, 224)[-1]
    for piece in pieces:
        assert len(piece.ids) == len(piece.labels) <= 24
        assert piece.ids.count(first) == piece.ids.count(last) == len(piece.images) <= 2
        assert piece.ids[: len(task.format.encoder.prefix)] == task.format.encoder.prefix
    assert sample.notes == []


def test_the_chunk_format_takes_no_patch_tokens():
    with pytest.raises(ConfigError, match="format: neva"):
        task_of("interleaved", context(), placeholder={"patch_size": 14})


def test_a_document_is_given_up_after_a_hundred_images_that_do_not_decode():
    task = task_of("interleaved", context(), max_images=1)
    assert shades(task.prepare(matched(["A."], [0] * 101, *[b"junk"] * 100, 9))) == [9]
    assert reason(task, matched(["A."], [0] * 102, *[b"junk"] * 101, 9)) == "corrupt_image"
