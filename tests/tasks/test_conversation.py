"""Samples, placeholders, aspect modes, truncation and batches of the conversation task."""

import collections
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies
from PIL import Image
from tokenizers import AddedToken
from torchvision import transforms

from flamingo_data.documents.chat.reader import CAPTION_PROMPTS
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.formats.slots import Example
from flamingo_data.media.recipes import CLIP_MEAN
from flamingo_data.task import Sample, attempt
from flamingo_data.tasks import make_task
from tests.support.chats import (
    chat,
    chat_tokenizer,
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
    turns,
)
from tests.support.shards import encode

#: Short enough to write whole texts out.
BRIEF = {"before_user": "Q:", "before_answer": "A:"}


def make(template=BRIEF, side=28, **options):
    return task_of("conversation", context(side=side), template=template, **options)


@pytest.fixture(scope="module")
def task():
    return make()


def vqa(random_key=None, **record):
    return Sample("k", members({"context": "Why?", **record}, 9), random_key=random_key)


def test_a_caption_is_stripped_and_its_prompt_depends_on_the_key_alone(task):
    def text(key, place):
        sample = Sample(key, {"jpg": picture(9), "txt": b" A <image>cat.\n"}, random_key=place)
        return decode(task, task.prepare(sample).ids)

    assert all(text(str(key), "here") == text(str(key), "there") for key in range(10))
    assert {text(str(key), 0) for key in range(30)} == {
        f"Q:<image>\n{prompt}\nA:A cat.</s>" for prompt in CAPTION_PROMPTS
    }
    assert len(CAPTION_PROMPTS) == 3


def test_a_question_without_a_placeholder_gets_one(task):
    assert decode(task, task.prepare(vqa(answers="So.")).ids) == "Q:<image>\nWhy?A:So.</s>"
    assert decode(task, task.prepare(vqa(context="Why <image>?", answers=[2])).ids) == "Q:Why <image>?A:2</s>"


def test_one_of_several_answers_is_chosen_reproducibly_and_by_weight(task):
    def chosen(**record):
        return [trained(task, task.prepare(vqa(place, answers=["a", "b", "c"], **record)))[0] for place in range(150)]

    assert chosen() == chosen()
    assert set(chosen()) == {"a</s>", "b</s>", "c</s>"}
    counts = collections.Counter(chosen(answer_weights=[0.2, 0.8, 0]))
    assert set(counts) == {"a</s>", "b</s>"}
    assert counts["b</s>"] > 2 * counts["a</s>"]


def test_all_images_are_kept_in_the_order_of_their_numbers(task):
    greys = list(range(10, 130, 10))
    files = members({"conversations": turns("<image>" * 11, "a", "<image>", "b")}, *greys)
    assert shades(task.prepare(Sample("k", dict(sorted(files.items()))))) == greys


@pytest.mark.parametrize(
    "record",
    [
        {"texts": turns("<image>q", "a")},
        turns("<image>q", "a"),
        {"conversations": [{"role": "user", "content": "<image>q"}, {"role": "assistant", "content": "a"}]},
    ],
)
def test_other_spellings_of_a_chat(task, record):
    sample = Sample("k", {**members(record), "jpg": picture(9)})
    assert task.prepare(sample).ids == task.prepare(chat("<image>q", "a", images=[9])).ids


def test_a_system_turn_replaces_the_system_prompt(task):
    sample = Sample("k", members({"conversations": [{"from": "system", "value": "S"}, *turns("q", "a")]}))
    assert make("v1").prepare(sample).ids == make("v1", system="S").prepare(chat("q", "a")).ids
    assert reason(task, sample) == "wrong_roles"


def test_a_leading_answer_is_dropped_by_some_templates_with_its_images():
    record = {"conversations": [{"from": "gpt", "value": "<image>Hello"}, *turns("<image>q", "a")]}
    sample = Sample("k", members(record, 10, 20))
    for name in ("v1", "llama_2", "llama_3", "mistral"):
        example = make(name).prepare(sample)
        assert (example.ids, shades(example)) == (make(name).prepare(chat("<image>q", "a", images=[9])).ids, [20])
    assert {reason(make(name), sample) for name in ("plain", "yi_34b", "nvgpt")} == {"wrong_roles"}


def test_an_unanswered_last_turn_is_left_out_and_counted(task):
    sample = chat("q", "a", "<image>", images=[b"never decoded"])
    assert decode(task, task.prepare(sample).ids) == "Q:qA:a</s>"
    assert sample.notes == ["unanswered_turn"]


def from_roles(*roles):
    return Sample("k", members({"conversations": [{"from": role, "value": "x"} for role in roles]}))


@pytest.mark.parametrize(
    ("sample", "why"),
    [
        (from_roles("human", "human", "gpt"), "wrong_roles"),
        (from_roles("human", "gpt", "gpt"), "wrong_roles"),
        (from_roles("human", "robot"), "wrong_roles"),
        (from_roles("human", "gpt", "system", "gpt"), "wrong_roles"),
        (from_roles(None), "malformed_conversation"),
        (from_roles(), "malformed_conversation"),
        (chat("q", True), "malformed_conversation"),
        (chat("<image>", "a"), "image_count_mismatch"),
        (chat("<image>", "a", "<image>", "a", images=[9]), "image_count_mismatch"),
        (chat("<image>", "a", images=[9, 9]), "image_count_mismatch"),
        (chat("q"), "no_answer"),
        (chat("q", " </s>"), "no_answer"),
        (chat("q", "\ud800"), "invalid_text"),
        (chat("<image>", "a", images=[b"junk"]), "corrupt_image"),
        (vqa(), "no_answer"),
        (vqa(answers=[]), "no_answer"),
        (vqa(answers=[None]), "malformed_conversation"),
        (vqa(answers=["a"], answer_weights=[0]), "malformed_conversation"),
        (vqa(answers=["a", "b"], answer_weights=[1]), "malformed_conversation"),
        (Sample("k", {"txt": b"A caption."}), "no_image"),
        (Sample("k", {"jpg": picture(9)}), "no_conversation"),
        (Sample("k", {"json": b"{"}), "malformed_json"),
        (Sample("k", {"json": b"7"}), "malformed_conversation"),
    ],
)
def test_bad_input_is_a_skip_with_a_reason(task, sample, why):
    assert reason(task, sample) == why
    assert task.advice({why: 1})


WORDS = strategies.sampled_from(["", " ", "a", "<image>", "human", "gpt", "system", "0.png", "\ud800", "</s>"])
VALUES = strategies.none() | strategies.booleans() | strategies.integers(-1, 2) | strategies.floats() | WORDS
TURNS = strategies.fixed_dictionaries({"from": WORDS, "value": WORDS}, optional={"label": VALUES})
FIELDS = ["conversations", "texts", "images", "matched_text_indices", "context", "answers", "answer_weights", "caption"]
RECORDS = strategies.dictionaries(
    strategies.sampled_from(FIELDS), VALUES | strategies.lists(VALUES | TURNS) | strategies.lists(WORDS), max_size=4
)


@pytest.mark.parametrize("setting", ["conversation", "interleaved", {"type": "interleaved", "format": "neva"}])
def test_no_record_makes_a_task_fail(setting):
    task = make_task(setting, context())

    @settings(max_examples=150)
    @given(RECORDS, strategies.integers(0, 2))
    def check(record, images):
        sample = Sample("k", members(record, *[9] * images))
        assert isinstance(attempt(task.prepare, sample, sample), (Example, Skip))

    check()


def test_an_image_token_that_needs_spaces_around_it_is_refused():
    tokenizer = chat_tokenizer(markers=[])
    tokenizer.add_tokens([AddedToken("<image>", single_word=True)])
    with pytest.raises(ConfigError, match="Add it as a special one"):
        task_of("conversation", context(tokenizer=tokenizer))


def test_preparing_leaves_the_sample_and_the_tokenizer_unchanged():
    tokenizer, files = chat_tokenizer(), members({"conversations": turns("x <image></s>", "a")}, 9)
    before = pickle.dumps(tokenizer), dict(files)
    task = task_of("conversation", context(tokenizer=tokenizer), template="plain")
    sample = Sample("k", files)
    assert task.prepare(sample).ids == pickle.loads(pickle.dumps(task)).prepare(sample).ids
    assert (pickle.dumps(tokenizer), files) == before


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        ("v1", {}, "<extra_id_4>" + "<extra_id_3>" * 574 + "<extra_id_5>"),
        ("v1", {"use_im_start_end": True}, "<extra_id_4>" + "<extra_id_3>" * 576 + "<extra_id_5>"),
        ("v1", {"mlp_downsample": True}, "<extra_id_4>" + "<extra_id_3>" * 142 + "<extra_id_5>"),
        ("v1", {"tokens": "<image>", "mlp_downsample": True, "patch_size": 16}, "<image>" * 121),
        ("v1", {"tokens": "<image>"}, "<image>" * 576),
        ("llama_3", {}, "".join(f"<|reserved_special_token_{n}|>" for n in [4, *[3] * 574, 5])),
    ],
    ids=range(6),
)
def test_placeholders_expand_to_patches(template, options, expected):
    task = make(template, side=336, placeholder={"patch_size": 14, **options})
    example = task.prepare(chat("(<image>)", "a", images=[9]))
    assert f"({expected})" in decode(task, example.ids)
    assert decode(task, task.format.placeholders.ids_at(224, 224)) == expected
    assert len(trained(task, example)) == 1


def test_patch_tokens_need_no_image_token_and_cannot_be_typed():
    tokenizer = chat_tokenizer(markers=[])
    tokenizer.add_tokens(["<extra_id_3>", "<extra_id_4>", "<extra_id_5>"])
    task = task_of("conversation", context(tokenizer=tokenizer), template=BRIEF, placeholder={"patch_size": 14})
    example = task.prepare(chat("<extra_id_3><image>", "a<extra_id_4>", images=[9]))
    assert decode(task, example.ids) == "Q:<extra_id_4><extra_id_3><extra_id_3><extra_id_5>A:a</s>"


def test_truncation_at_every_length_keeps_whole_images_and_decodes_no_others():
    texts, options = ("<image>q", "a b c", "<image><image>", "d <image> e"), {"placeholder": {"patch_size": 14}}
    shared, greys = context(), [10, 20, 30, 40]
    whole = task_of("conversation", shared, template=BRIEF, **options).prepare(chat(*texts, images=greys))
    first_label = next(place for place, label in enumerate(whole.labels) if label != -100)
    start, end = shared.tokenizer.convert_tokens_to_ids(["<extra_id_4>", "<extra_id_5>"])
    for limit in range(5, len(whole.ids) + 1):
        task = task_of("conversation", shared, template=BRIEF, max_tokens=limit, **options)
        fit = whole.ids[:limit].count(end) * (limit > first_label)
        sample = chat(*texts, images=greys[:fit] + [b"never decoded"] * (4 - fit))
        if limit <= first_label:
            assert reason(task, sample) == "nothing_to_train"
            continue
        example = task.prepare(sample)
        length = len(example.ids)
        assert length == limit or (whole.ids[length] == start and length + 4 > limit)
        assert (example.ids, example.labels) == (whole.ids[:length], whole.labels[:length])
        assert example.ids.count(start) == example.ids.count(end) == fit
        assert shades(example) == greys[:fit]
        assert sample.notes == ["truncated"] * (limit < len(whole.ids))


def test_max_images_cuts_before_the_first_image_too_many():
    task = make(max_images=1)
    example = task.prepare(chat("<image>", "a", "and <image>", "b", images=[10, 20]))
    assert (decode(task, example.ids), shades(example)) == ("Q:<image>A:a</s>Q:and ", [10])


def test_a_very_long_chat_is_cut_like_a_short_one():
    texts = ["What is this?", "A cat on a mat."]
    task = make("llama_3", max_tokens=150)
    long, short = task.prepare(chat(*texts * 3000)), make("llama_3").prepare(chat(*texts * 10))
    assert (long.ids, long.labels) == (short.ids[:150], short.labels[:150])


def test_a_batch_has_unshifted_labels_and_a_mask_by_position():
    tokenizer = chat_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    task = task_of("conversation", context(tokenizer=tokenizer), template=BRIEF)
    examples = [task.prepare(chat("<image>" * n, "a " * (n + 1), images=[200] * n)) for n in (0, 3, 1)]
    batch = collated(task, examples)
    assert batch["images"].shape == (3, 3, 1, 3, 28, 28)
    assert batch["num_images"].tolist() == batch["images"].flatten(2).any(2).sum(1).tolist() == [0, 3, 1]
    for example, ids, labels, mask in zip(examples, batch["input_ids"], batch["labels"], batch["attention_mask"]):
        length, padding = len(example.ids), len(ids) - len(example.ids)
        assert mask.tolist() == [1] * length + [0] * padding
        assert labels[length - 1 :].tolist() == [tokenizer.eos_token_id] + [-100] * padding
        assert labels[0] == -100
        assert ((labels == ids) | (labels == -100)).all()


def test_id_0_is_a_token_like_any_other():
    tokenizer = chat_tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(0)
    task = task_of("conversation", context(tokenizer=tokenizer), template=BRIEF)
    short, long = task.prepare(chat("q", "a")), task.prepare(chat("q", "a b c"))
    batch, last = collated(task, [short, long]), len(short.ids) - 1
    assert batch["input_ids"][0, last : last + 2].tolist() == [0, 0]
    assert batch["labels"][0, last : last + 2].tolist() == [0, -100]
    assert batch["attention_mask"][0, last : last + 2].tolist() == [1, 0]


def test_text_alone_batches_with_one_blank_image(task):
    batch = collated(task, [task.prepare(chat("q", "a"))] * 2)
    assert torch.equal(batch["images"], torch.zeros(2, 1, 1, 3, 28, 28))
    assert batch["num_images"].tolist() == [0, 0]


def noise(width, height):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    return image, encode(image, "PNG")


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("width", "height"), [(61, 30), (30, 61), (40, 40)])
def test_pad_centres_on_the_mean_colour(width, height, fused):
    mean = (0.2, 0.5, 0.9)
    steps = [transforms.Resize(32), transforms.CenterCrop(32), transforms.ToTensor(), transforms.Normalize(mean, 1)]
    processor = transforms.Compose(steps if fused else [*steps, torch.clone])
    task = task_of("conversation", context(image_processor=processor), aspect="pad")
    image, data = noise(width, height)
    side = max(width, height)
    square = Image.new("RGB", (side, side), (51, 127, 229))
    square.paste(image, ((side - width) // 2, (side - height) // 2))
    ours = collated(task, [task.prepare(chat("<image>", "a", images=[data]))])["images"][0, 0, 0]
    assert bool(task.transform.recipe) == fused
    torch.testing.assert_close(ours, processor(square), atol=1.01 / 255, rtol=0)


def test_pad_shrinks_a_long_strip_first():
    (image,) = make(aspect="pad").prepare(chat("<image>", "a", images=[picture(0, 60_000, 150)])).images
    assert image[:, 0, 0].tolist() == [int(255 * mean) for mean in CLIP_MEAN]


def test_keep_resizes_without_a_crop_and_batches_with_sizes():
    task = make(aspect="keep", placeholder={"patch_size": 14, "tokens": "<image>"})
    sizes = {(1200, 300): [112, 448], (300, 1200): [448, 112], (50, 50): [224, 224], (640, 480): [224, 298]}
    examples = [task.prepare(chat("<image>", "a", images=[picture(255, *size)])) for size in sizes]
    batch = collated(task, examples)
    assert batch["images"].shape == (4, 1, 1, 3, 448, 448)
    assert batch["image_sizes"][:, 0].tolist() == list(sizes.values())
    for example, image, (height, width) in zip(examples, batch["images"][:, 0, 0, 0], sizes.values()):
        assert example.ids.count(task.format.placeholders.ids_at(224, 224)[0]) == (height // 14) * (width // 14)
        assert image[:height, :width].all()
        assert image.count_nonzero() == height * width
    assert reason(task, chat("<image>", "a", images=[picture(9, 900, 10)])) == "extreme_aspect_ratio"


def test_keep_counts_patches_without_decoding():
    task = make(aspect="keep", placeholder={"patch_size": 14}, max_tokens=300)
    header_only = picture(20)[:50]
    assert shades(task.prepare(chat("<image>", "a", "<image>", "b", images=[picture(10, 9, 9), header_only]))) == [10]


def test_template_interleaved_is_nevas_document_format():
    task = make_task({"type": "conversation", "template": "interleaved"}, context())
    assert decode(task, task.prepare(Sample("k", page("A.", 9, "B."))).ids) == "A. <image> B."


@pytest.mark.parametrize(
    "change",
    [
        {"template": "llama_2"},
        {"system": "S"},
        {"max_tokens": 99},
        {"max_images": 2},
        {"aspect": "pad"},
        {"placeholder": {"patch_size": 7}},
        {"caption_prompts": ["Go."]},
    ],
)
def test_options_hold_all_that_changes_the_stream(change):
    assert make(**{"template": "v1", **change}).options() != make("v1").options() == make("v1").options()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aspect": "crop"}, "aspect cannot be 'crop'"),
        ({"placeholder": {"patch": 14}}, "Did you mean 'patch_size'"),
        ({"placeholder": {"patch_size": 28}}, "too large for 28x28"),
        ({"placeholder": {"mlp_downsample": True}}, "need a patch_size"),
        ({"placeholder": {"tokens": ["a", "b"]}}, "one token, or three"),
        ({"placeholder": {"patch_size": 2}, "max_tokens": 196}, "one image takes 196"),
        ({"caption_prompts": []}, "one or more"),
        ({"max_image": 2}, "Did you mean 'max_images'"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        make_task({"type": "conversation", **options}, context())


def test_processors_that_a_mode_cannot_use_are_refused():
    uncropped = transforms.Compose([transforms.Resize(28), transforms.ToTensor()])
    with pytest.raises(ConfigError, match="many sizes"):
        task_of("conversation", context(image_processor=uncropped), placeholder={"patch_size": 14})
    with pytest.raises(ConfigError, match="only resizes"):
        task_of("conversation", context(image_processor=transforms.ToTensor()), aspect="keep")
