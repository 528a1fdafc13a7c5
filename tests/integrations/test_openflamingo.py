"""`get_data` and its companions, against OpenFlamingo's interface."""

import argparse
import json
import random
import sys

import pytest
import torch
import webdataset
from PIL import Image
from tokenizers import normalizers

import flamingo_data
from flamingo_data import FlamingoDataError, get_data, make_labels
from tests.support.flamingo import clip_processor, grey_levels, make_args
from tests.support.shards import b64, caption_shards, document, jpeg, large_jpeg, level_at, picture, write_tar
from tests.support.streams import take
from tests.support.tokenizers import make_tokenizer

IMAGE, END = "<image>", "<|endofchunk|>"


@pytest.fixture(
    scope="module",
    params=[
        "plain",
        "bos",
        pytest.param("gpt2", marks=pytest.mark.models),
        pytest.param("roberta", marks=pytest.mark.models),
    ],
)
def any_tokenizer(request):
    if request.param in ("plain", "bos"):
        return make_tokenizer(bos=request.param == "bos")
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        {"gpt2": "openai-community/gpt2", "roberta": "FacebookAI/roberta-base"}[request.param]
    )
    tokenizer.add_special_tokens({"additional_special_tokens": [END, IMAGE], "pad_token": "<PAD>"})
    return tokenizer


def reference(tokenizer, text, max_tokens, padding="max_length"):
    encoded = tokenizer(text + tokenizer.eos_token, max_length=max_tokens, truncation=True, padding=padding)
    return encoded["input_ids"], encoded["attention_mask"]


def one_document(folder, record, tokenizer, **changes):
    shard = write_tar(folder / "0.tar", [("0.json", record)])
    data = get_data(make_args(shard, batch_size=1, samples=1, **changes), clip_processor(), tokenizer, "mmc4")
    [(images, [(ids, mask)])] = list(data.dataloader)
    shown = [round(float(grey_levels(image).mean()) / 5) * 5 for image in images[0] if image.any()]
    return (ids[0].tolist(), mask[0].tolist()), shown, data.stats()


def test_batches_have_the_shapes_that_the_train_loop_unpacks(captions, documents, tokenizer):
    laion = get_data(make_args(captions, workers=1), clip_processor(), tokenizer, "image_text")
    assert isinstance(laion.dataloader, webdataset.WebLoader)
    assert laion.sampler is None
    images, (ids, mask) = next(iter(laion.dataloader))
    assert (images.shape, images.dtype, ids.dtype, mask.dtype) == (
        (4, 3, 32, 32),
        torch.float32,
        torch.int64,
        torch.int64,
    )
    assert mask[:, -1].any()

    images, text = next(iter(get_data(make_args(documents, workers=1), clip_processor(), tokenizer, "mmc4").dataloader))
    assert images.shape == (4, 6, 3, 32, 32)
    assert [(ids.shape, mask.shape) for ids, mask in text] == [((1, 256), (1, 256))] * 4
    assert "horovod" not in sys.modules


@pytest.mark.parametrize("caption", ["  a cat \n", "café ☕", "word " * 200, "x" * 500, "one,  two   three " * 30])
def test_caption_ids(caption, any_tokenizer, tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("0.jpg", jpeg()), ("0.txt", caption)])
    [(_, (ids, mask))] = get_data(make_args(shard, 1, 1), clip_processor(), any_tokenizer, "image_text").dataloader
    assert (ids[0].tolist(), mask[0].tolist()) == reference(any_tokenizer, IMAGE + caption.strip() + END, 32, False)


def test_document_ids_and_the_kth_image_belongs_to_the_kth_token(any_tokenizer, tmp_path):
    text, shown, _ = one_document(tmp_path, document(matches=(2, 1)), any_tokenizer)
    assert text == reference(any_tokenizer, f"A.{IMAGE}B.{END}{IMAGE}C.{END}", 256)
    assert shown == [level_at(1), level_at(2)]


@pytest.mark.parametrize("seed", range(8))
def test_random_documents_follow_the_recipe(seed, any_tokenizer, tmp_path):
    rng = random.Random(seed)
    words = ["a", "photo", "of", "naïve", "12.5", "猫", "", "well-lit,", "\n", "unpronounceable"]
    sentences = ["a"] * 2 + [" ".join(rng.choices(words, k=rng.randrange(1, 40))) for _ in range(rng.randrange(1, 30))]
    matches = [1, 0, *rng.sample(range(2, len(sentences)), min(rng.randrange(9), len(sentences) - 2))]
    max_tokens = rng.choice([24, 100, 256])
    text, shown, _ = one_document(tmp_path, document(sentences, matches), any_tokenizer, mmc4_max_tokens=max_tokens)

    joined = " ".join(END + IMAGE + s if i in matches[:6] else s for i, s in enumerate(sentences)).replace(END, "", 1)
    joined = joined.replace(f" {END}", END).replace(f"{IMAGE} ", IMAGE).replace(f" {IMAGE}", IMAGE)
    assert text == reference(any_tokenizer, joined + END, max_tokens)
    assert (
        shown
        == [level_at(at) for at in sorted(matches[:6])][: text[0].count(any_tokenizer.convert_tokens_to_ids(IMAGE))]
    )


def test_matching_maximises_the_total_and_then_applies_the_threshold(tokenizer, tmp_path):
    matrix = [[0.40, 0.39, 0.0], [0.38, 0.10, 0.0], [0.0, 0.0, 0.23]]
    text, shown, _ = one_document(tmp_path, document(matches=(0, 1, 2), similarity_matrix=matrix), tokenizer)
    assert text == reference(tokenizer, f"{IMAGE}A.{END}{IMAGE}B. C.{END}", 256)
    assert shown == [level_at(1), level_at(0)]


@pytest.mark.parametrize(("size", "images"), [(10_999, 2), (11_000, 3)])
def test_images_need_eleven_thousand_bytes(size, images, tokenizer, tmp_path):
    record = document(matches=(0, 1, 2))
    record["image_info"][0]["image_base64"] = b64(jpeg().ljust(size, b"\0"))
    assert len(one_document(tmp_path, record, tokenizer)[1]) == images


def test_an_image_past_the_cut_is_never_decoded(tokenizer, tmp_path):
    record = document(["A.", "long " * 300, "C."], matches=(0, 1, 2))
    record["image_info"][2]["image_base64"] = b64(b"not an image" * 1000)
    _, shown, stats = one_document(tmp_path, record, tokenizer)
    assert (shown, stats["notes"]) == ([level_at(0), level_at(1)], {"truncated": 1})


def test_a_corrupt_image_gives_its_sentence_to_another(tokenizer, tmp_path):
    record = document(["A.", "B."], matches=(0, 1, 3), similarity_matrix=[[0.5, 0.1], [0.1, 0.3], [0.3, 0.1]])
    record["image_info"][0]["image_base64"] = b64(large_jpeg()[:11_500])
    _, shown, stats = one_document(tmp_path, record, tokenizer)
    assert (shown, stats["notes"]) == ([level_at(3), level_at(1)], {"corrupt_image": 1})


def test_half_of_the_single_image_documents_are_dropped(tokenizer, tmp_path):
    shard = write_tar(tmp_path / "0.tar", [(f"{n}.json", document(matches=[1])) for n in range(20)])
    data = get_data(make_args(shard, samples=200), clip_processor(), tokenizer, "mmc4")
    list(data.dataloader)
    assert 150 < data.stats()["skipped"]["single_image_dropped"] < 250


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mmc4_textsim_threshold": 30}, r"(?s)low_similarity.*threshold is 30.*rejects everything.*0\.24"),
        ({"mmc4_min_num_images": 2}, "too_few_images"),
        ({"mmc4_max_tokens": 3}, "image_is_last_token"),
    ],
)
def test_rejections(changes, message, tokenizer, tmp_path):
    with pytest.raises(FlamingoDataError, match=message):
        one_document(tmp_path, document(["A.", "B."], matches=[1]), tokenizer, **changes)


def chat_record():
    entries = {f"_!_IMAGE{n}_!_": {"base64_image": b64(jpeg(level_at(n)))} for n in (1, 2, 3)}
    return {"is_gpt": True, "example": "Hi. _!_IMAGE3_!_ A. _!_IMAGE1_!_ B. _!_IMAGE2_!_ C.", "image_map": entries}


def test_a_chat_record_follows_its_text_and_is_cut_after_the_last_image_that_fits(tokenizer, tmp_path):
    text, shown, _ = one_document(tmp_path, chat_record(), tokenizer, mmc4_max_num_images=2)
    assert text == reference(tokenizer, f"Hi.{IMAGE}A.{END}{IMAGE}B.{END}", 256)
    assert shown == [level_at(3), level_at(1)]


@pytest.mark.parametrize("depth", [1, 3, 3000])
def test_special_tokens_in_text_are_removed_and_removal_forms_none(depth, tokenizer, tmp_path):
    forged = "<im" * depth + "<|endoftext|><PAD>" + "age>" * depth + "B."
    (ids, _), shown, _ = one_document(tmp_path, document(["A.", forged], (0, 1)), tokenizer, mmc4_max_tokens=30_000)
    specials = [token for token in tokenizer.convert_ids_to_tokens(ids) if token in (IMAGE, END, tokenizer.eos_token)]
    assert specials == [IMAGE, END, IMAGE, END, tokenizer.eos_token]
    assert len(shown) == 2


def test_flips_are_decided_for_each_image(captions, tokenizer):
    def mirrored(**changes):
        images, _ = next(
            iter(get_data(make_args(captions, 80, 80, **changes), clip_processor(), tokenizer, "image_text").dataloader)
        )
        return int((images[..., :16].mean((1, 2, 3)) < images[..., 16:].mean((1, 2, 3))).sum())

    assert 25 < mirrored() < 55
    assert (mirrored(data_flip_probability=0), mirrored(data_flip_probability=1)) == (0, 80)


def test_the_callers_tokenizer_is_neither_changed_nor_obeyed_on_padding(captions):
    tokenizer = make_tokenizer()
    tokenizer.padding_side = tokenizer.truncation_side = "left"
    tokenizer(["a"], padding="max_length", truncation=True, max_length=2)
    before = tokenizer.backend_tokenizer.to_str()
    for _, (ids, mask) in get_data(make_args(captions), clip_processor(), tokenizer, "image_text").dataloader:
        assert mask[:, :4].all()
        assert tokenizer.convert_ids_to_tokens(ids[:, 0]) == [IMAGE] * 4
    assert (tokenizer.padding_side, tokenizer.backend_tokenizer.to_str()) == ("left", before)


@pytest.mark.parametrize(
    ("samples", "workers", "floor", "batches"),
    [(100, 0, False, 13), (100, 4, False, 16), (100, 0, True, 12), (100, 5, True, 10)],
)
def test_batch_counts(samples, workers, floor, batches, captions, tokenizer):
    args = make_args(captions, samples=samples, workers=workers, world_size=2, rank=1)
    loader = flamingo_data.get_laion_dataset(args, clip_processor(), tokenizer, floor=floor).dataloader
    assert (loader.num_batches, len(loader), loader.num_samples) == (batches, batches, batches * 8)
    assert sum(1 for _ in loader) == batches


def test_the_epoch_defaults_to_the_recorded_size(tokenizer, tmp_path):
    args = make_args(caption_shards(tmp_path, [5, 6]), samples=None)
    with pytest.raises(ValueError, match="--train_num_samples_laion"):
        get_data(args, clip_processor(), tokenizer, "image_text")
    (tmp_path / "sizes.json").write_text(json.dumps({"000.tar": 5, "001.tar": 6}))
    assert flamingo_data.get_dataset_size(args.laion_shards) == (11, 2)
    assert get_data(args, clip_processor(), tokenizer, "image_text").dataloader.num_batches == 3
    with pytest.raises(ValueError, match="no batches"):
        flamingo_data.get_laion_dataset(make_args(args.laion_shards, 12, None), clip_processor(), tokenizer, floor=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mmc4_shards": None}, "--mmc4_shards"),
        ({"batch_size_mmc4": 0}, "batch_size_mmc4 must be at least 1"),
        ({"workers": -1}, "workers"),
        ({"seed": "x"}, "args.seed must be a whole number"),
        ({"data_processes": 0}, "args.data_processes must be at least 1"),
        ({"data_processes": 3, "workers": 2}, "each process needs a worker"),
        ({"data_limits": {"pixel": 1}}, "in args.data_limits. Did you mean 'pixels'"),
        ({"train_num_samples_mmc4": -5}, "train_num_samples_mmc4"),
        ({"mmc4_textsim_threshold": None}, "mmc4_textsim_threshold"),
        ({"mmc4_min_num_images": 7}, "must not exceed"),
        ({"data_lanes": 3}, "Valid lanes: 1, 2, 4"),
        ({"data_epoch_mode": "restrat"}, "Did you mean 'restart'"),
        ({"data_flip_probability": 2}, "between 0 and 1"),
        ({"world_size": 2}, "no rank"),
        ({"world_size": 2, "rank": 2}, "below world_size"),
    ],
)
def test_a_wrong_argument_is_named(changes, message, documents, tokenizer):
    with pytest.raises(ValueError, match=message):
        get_data(make_args(documents, **changes), clip_processor(), tokenizer, "mmc4")


def test_wrong_types_tokenizers_and_shards_say_how_to_fix_them(captions, documents, tokenizer):
    with pytest.raises(ValueError, match="Valid: image_text, mmc4"):
        get_data(make_args(captions), clip_processor(), tokenizer, "laion")
    bare = make_tokenizer(markers=False)
    with pytest.raises(ValueError, match=r"no <image> token.*add_special_tokens"):
        get_data(make_args(captions), clip_processor(), bare, "image_text")
    bare.add_special_tokens({"additional_special_tokens": [END, IMAGE]})
    with pytest.raises(ValueError, match=r"no pad token.*add_special_tokens"):
        get_data(make_args(captions), clip_processor(), bare, "image_text")
    for shards, kind in (captions, "mmc4"), (documents, "image_text"):
        with pytest.raises(FlamingoDataError, match="shards of another type"):
            list(get_data(make_args(shards), clip_processor(), tokenizer, kind).dataloader)


def test_added_flags_and_shared_epoch_steer_the_loader(captions, tokenizer):
    flags = ["--laion_max_tokens", "3", "--data_epoch_mode", "restart", "--data_limits", '{"pixels": 9999}']
    ours = flamingo_data.add_data_args(argparse.ArgumentParser()).parse_args(flags)
    data = flamingo_data.get_dataset_fn("image_text")(make_args(captions, **vars(ours)), clip_processor(), tokenizer, 2)
    assert data.shared_epoch.get_value() == 2
    data.shared_epoch.set_value(5)
    assert take(data.dataloader, 1)[0][1][0].shape == (4, 3)
    assert data.state_dict()["epoch"] == 5

    own = flamingo_data.DataInfo(dataloader=[], shared_epoch=flamingo_data.SharedEpoch(1))
    own.set_epoch(4)
    assert own.shared_epoch.get_value() == 4


def test_webdatasets_own_stages_can_follow_the_loader(captions, tokenizer):
    loader = get_data(make_args(captions), clip_processor(), tokenizer, "image_text").dataloader
    assert list(loader.map(lambda batch: len(batch[0]))) == [4] * 4


def test_the_preprocess_functions_match_the_loader(tokenizer, tmp_path):
    processor, record = clip_processor(), document(matches=(2, 0))
    text, shown, _ = one_document(tmp_path, record, tokenizer)
    images, (ids, mask) = flamingo_data.preprocess_interleaved(
        (json.dumps(record).encode(),), tokenizer, processor, 0.24, 1, 6
    )
    assert (ids.tolist(), mask.tolist()) == ([text[0]], [text[1]])
    assert grey_levels(images[:2]).mean((1, 2, 3)).tolist() == pytest.approx(shown, abs=2)
    assert images.shape == (6, 3, 32, 32)
    with pytest.raises(ValueError, match="low_similarity"):
        flamingo_data.preprocess_interleaved((json.dumps(record),), tokenizer, processor, 0.9, 1, 6)

    images, (ids, _) = flamingo_data.preprocess_gpt_interleaved(
        chat_record(), tokenizer, processor, 1, 4, max_tokens=40
    )
    assert ([bool(image.any()) for image in images], ids.shape) == ([True, True, True, False], (1, 40))

    ids, mask = flamingo_data.preprocess_laion_text([" a cat", "a photo of the dog"], tokenizer)
    assert (ids[0].tolist(), mask[0].tolist()) == reference(tokenizer, f"{IMAGE}a cat{END}", ids.shape[1])

    random.seed(0)
    images = flamingo_data.preprocess_image([picture().convert("L")] * 20 + [Image.new("RGBA", (9, 9))], processor)
    assert len(images[:20].unique(dim=0)) == 2
    assert grey_levels(images[20]).min() > 254
    samples = [{"txt": 1, "webp": 1}, {"txt": 1}, {"jpg": 1}]
    assert [flamingo_data.filter_no_caption_or_no_image(sample) for sample in samples] == [True, False, False]


def test_make_labels_equals_a_walk_through_the_tokens(tokenizer):
    image, end, pad = tokenizer.convert_tokens_to_ids([IMAGE, END, "<PAD>"])
    ids = torch.tensor([image, end, pad, 7, 8, 9])[
        torch.randint(6, (200, 12), generator=torch.Generator().manual_seed(0))
    ]
    expected = []
    for row in ids.tolist():
        inside = False
        for token in row:
            expected.append(token if inside and token not in (image, pad) else -100)
            inside = token == image or (inside and token != end)
    assert make_labels(ids, tokenizer).flatten().tolist() == expected
    assert torch.equal(make_labels(ids, tokenizer, interleaved=False) == -100, (ids == image) | (ids == pad))


def test_markers_that_a_tokenizer_misses_inside_text_are_refused(captions):
    tokenizer = make_tokenizer(markers=False)
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend("▁")  # As in Llama's.
    tokenizer.add_tokens([END, IMAGE])
    with pytest.raises(ValueError, match="Add it as a special one"):
        get_data(make_args(captions), clip_processor(), tokenizer, "image_text")
