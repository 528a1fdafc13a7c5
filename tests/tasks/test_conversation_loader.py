"""Conversations and documents through the converters, the loader and a model."""

import functools
import json

import pytest
import torch
import transformers

from flamingo_data import Loader
from flamingo_data.errors import NoUsableDataError, StateError
from tests.support.chats import chat_tokenizer, members, page, picture, turns
from tests.support.commands import put, run_json
from tests.support.shards import write_shards


def chat_members(number):
    """Each image's shade is its sample's number."""
    images = number % 3
    texts = ["<image>" * images + "What is this?", f"chat {number}" + " more" * (number % 4)]
    return members({"conversations": turns(*texts)}, *[number] * images)


def page_members(number):
    return page(*[number, f"page {number} " + "A cat on a mat. " * 3] * (1 + number % 5))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("chats"), [10] * 4, chat_members)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("pages"), [6] * 4, page_members)


def loader(**options):
    defaults = {"tokenizer": chat_tokenizer(), "image_processor": {"size": 28}, "batch_size": 4, "workers": 0}
    return Loader(**{**defaults, **options})


def plain(batches):
    return [{name: value if name == "keys" else value.tolist() for name, value in batch.items()} for batch in batches]


def texts(made, batch, field="input_ids"):
    rows = zip(batch[field], batch["attention_mask"])
    return [made.tokenizer.decode(row[(row >= 0) & (mask == 1)]) for row, mask in rows]


@pytest.mark.parametrize("packing", [False, True, {"split_documents": True, "block_rows": 4}])
def test_four_tasks_mix_pack_and_resume_exactly(chats, pages, captions, documents, packing):
    sources = [
        {"shards": chats, "task": {"type": "conversation", "template": "yi_34b", "max_tokens": 96, "max_images": 4}},
        {"shards": pages, "task": {"type": "interleaved", "max_tokens": 64, "flip_probability": 0.5}},
        {"shards": captions, "task": "caption"},
        {"shards": documents, "task": {"type": "mmc4", "max_tokens": 64}},
    ]
    options = {"sources": sources, "packing": packing, "batches_per_epoch": 6, "image_processor": {"size": 8}}
    with loader(**options) as whole:
        batches, states = zip(*((batch, json.dumps(whole.state_dict())) for batch in whole))
        assert len(whole.stats()["delivered_by_source"]) == 4
    image_id = whole.tokenizer.convert_tokens_to_ids("<image>")
    for batch in batches:
        assert batch["images"].shape == (4, 6, 1, 3, 8, 8)
        is_real = batch["segment_ids"] > 0 if packing else batch["attention_mask"]
        assert ((batch["input_ids"] == image_id) * is_real).sum(1).equal(batch["num_images"])
        assert ("segment_ids" in batch) == bool(packing)
    for done, workers in ((1, 0), (4, 2 if packing is True else 0)):
        with loader(**options, workers=workers) as resumed:
            resumed.load_state_dict(json.loads(states[done - 1]))
            assert plain(resumed) == plain(batches[done:])


def test_packed_rows_keep_each_chat_with_its_images_and_labels(chats):
    task = {
        "type": "conversation",
        "template": "mistral",
        "max_tokens": 160,
        "aspect": {"mode": "keep", "short_side": 8},
    }
    with loader(sources=chats, task=task, packing=True, evaluate=True, uint8_images=True) as made:
        rows = [{name: value[row] for name, value in b.items()} for b in made for row in range(len(b["keys"]))]
    assert sorted(int(key) for row in rows for key in row["keys"]) == list(range(40))
    assert len(rows) < 20
    for row in rows:
        for segment, number in enumerate(map(int, row["keys"]), 1):
            labels, shown = row["labels"][row["segment_ids"] == segment], row["image_segment_ids"] == segment
            assert made.tokenizer.decode(labels[labels >= 0]) == f"chat {number}" + " more" * (number % 4) + "</s>"
            assert row["images"][shown, 0, 0, 0, 0].tolist() == [number] * (number % 3)
            assert row["image_sizes"][shown].tolist() == [[8, 10]] * (number % 3)


def test_a_state_does_not_fit_another_template(chats):
    with loader(sources=chats, task="conversation", batches_per_epoch=2) as made:
        state = made.state_dict()
    other = loader(sources=chats, task={"type": "conversation", "template": "llama_2"}, batches_per_epoch=2)
    with other, pytest.raises(StateError, match="template"):
        other.load_state_dict(state)


def test_a_bad_sample_is_counted_with_shard_and_key(tmp_path):
    shards = write_shards(tmp_path, [4], lambda n: chat_members(n) | ({"5.png": picture(0)} if n == 2 else {}))
    with loader(sources=shards, task="conversation", evaluate=True) as made:
        assert sorted(key for batch in made for key in batch["keys"]) == ["0", "1", "3"]
        (example,) = made.stats()["skipped_examples"]["image_count_mismatch"]
    assert (example["shard"], example["key"]) == (str(tmp_path / "000.tar"), "2")


def test_a_limit_that_leaves_nothing_is_explained(chats):
    made = loader(sources=chats, task={"type": "conversation", "max_tokens": 4}, batches_per_epoch=1)
    with made, pytest.raises(NoUsableDataError, match="No answer begins within max_tokens"):
        list(made)


def test_converted_llava_and_obelics_load(tmp_path):
    for shade in (10, 20):
        put(tmp_path / f"images/{shade}.png", picture(shade))
    put(tmp_path / "urls.csv", "url,path\nhttps://example.org/a,20.png\nhttps://example.org/b,10.png\n")
    llava = {"image": ["20.png", "10.png"], "conversations": turns("<image><image>", "Two.")}
    obelics = {"images": ["https://example.org/a", None, "https://example.org/b"], "texts": [None, "Two.", None]}
    cases = [
        ("llava", llava, [], {"type": "conversation", "template": "plain"}, "<image><image>Two.\n"),
        (
            "obelics",
            obelics,
            ["--image-table", tmp_path / "urls.csv"],
            {"type": "interleaved", "format": "neva"},
            "<image> Two. <image>",
        ),
    ]
    for name, record, more, task, text in cases:
        table = put(tmp_path / f"{name}.json", json.dumps([record]))
        folders = ["--image-dir", tmp_path / "images", "--output-dir", tmp_path / name]
        run_json("convert", name, "--input", table, *folders, "--workers", 1, *more)
        with loader(sources=tmp_path / name, task=task, evaluate=True, uint8_images=True) as made:
            (batch,) = made
        assert texts(made, batch) == [text]
        assert batch["images"][0, :2, 0, 0, 0, 0].tolist() == [20, 10]


@pytest.mark.slow
def test_a_tiny_llava_learns_to_name_what_it_sees(tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # On busy cores, more threads only wait for each other.

    def sample(number):
        answers = ["A cat", "Two dogs"][: 1 + number % 4 // 3]
        if number % 5 == 4:
            return members({"conversations": turns("Which one?", "Yes")})
        seen = [(number + place) % 2 for place in range(len(answers))]
        rounds = [text for kind in seen for text in ("<image>", ["A cat", "Two dogs"][kind])]
        return members({"conversations": turns(*rounds)}, *(255 * kind for kind in seen))

    task = {"type": "conversation", "system": "", "placeholder": {"patch_size": 14, "tokens": "<image>"}}
    made = loader(sources=write_shards(tmp_path, [20] * 2, sample), task=task, batch_size=8, batches_per_epoch=60)
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(image_size=28, patch_size=14, **small),
            text_config=transformers.LlamaConfig(vocab_size=len(made.tokenizer), **small),
            image_token_index=made.tokenizer.convert_tokens_to_ids("<image>"),
            image_seq_length=4,
        )
    )

    def loss_of(batch, images):
        real = torch.arange(images.shape[1]) < batch["num_images"][:, None]
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
        return model(**inputs, pixel_values=images[real][:, 0] if real.any() else None).loss

    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    with made:
        for batch in made:
            loss = loss_of(batch, batch["images"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < losses[0] / 50
    # Only the pixels tell the answers apart, so it fails on swapped ones.
    assert loss_of(batch, -batch["images"]) > 5 * losses[-1]
