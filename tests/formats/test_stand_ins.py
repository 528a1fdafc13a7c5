"""Every rank's batch has each kind of media, at no cost to the samples, their order or their loss."""

import pytest
import torch

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from flamingo_data.loader import LoaderControl
from tests.support.chats import chat_tokenizer
from tests.support.vlms import IMAGE, members, message, model_of, pictures, processor_of, shard_of

pytest.importorskip("transformers", minversion="5")

TEXTS = [[message("user", "Say" + " more" * count), message("assistant", "A cat.")] for count in (9, 1, 5, 3)]
PICTURED = [message("user", IMAGE, "This?"), message("assistant", "A page.")]
NEVA = {"type": "conversation", "max_tokens": 256, "placeholder": {"tokens": "<image>", "patch_size": 16}}
PACKING = pytest.mark.parametrize("packing", [False, {"max_tokens": 256}], ids=["padded", "packed"])


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """The last one has an image."""
    samples = [*(members({"messages": chat}) for chat in TEXTS), members({"messages": PICTURED}, pictures((40, 40)))]
    return shard_of(tmp_path_factory.mktemp("chats"), *samples)


def load(chats, **keys):
    keys = {"task": "conversation", "processor": processor_of("qwen2.5"), "batch_size": 2, "workers": 0, **keys}
    return Loader(sources=chats, **keys)


def load_neva(chats, task=NEVA, **keys):
    parts = {"processor": None, "tokenizer": processor_of("llava").tokenizer, "image_processor": {"size": 32}}
    return load(chats, task=task, **{**parts, **keys})


@PACKING
def test_with_several_ranks_each_batch_has_each_kind_and_the_same_samples(chats, packing):
    keys = {"rank": 1, "world_size": 2, "batches_per_epoch": 6, "packing": packing, "batch_size": 1}
    loader, without = load(chats, **keys), load(chats, stand_ins=[], **keys)
    lacked_images = 0
    for batch, bare in zip(loader, without):
        assert {"pixel_values", "pixel_values_videos"} <= batch.keys()
        assert len(batch["pixel_values_videos"]) == 4  # The patches of one token.
        assert batch["labels"][batch["labels"] >= 0].tolist() == bare["labels"][bare["labels"] >= 0].tolist()
        assert (loader.trace(), loader.state_dict()) == (without.trace(), without.state_dict())
        shown, bare_shown = (LoaderControl(a).spec.collator.describe(b) for a, b in ((loader, batch), (without, bare)))
        assert [each.ids for each in shown[0].parts] == [each.ids for each in bare_shown[0].parts]
        lacked_images += "pixel_values" not in bare
    assert packing or lacked_images
    assert loader.stats()["stand_ins"] == {"video": 6, **({"image": lacked_images} if lacked_images else {})}


@pytest.mark.parametrize(
    ("keys", "kinds"),
    [
        ({}, set()),
        ({"rank": 0, "world_size": 2, "evaluate": True}, set()),
        ({"rank": 0, "world_size": 2, "stand_ins": ["image"]}, {"image"}),
        ({"stand_ins": ["image", "video"]}, {"image", "video"}),
        ({"rank": 0, "world_size": 2, "processor": processor_of("llava")}, {"image"}),
    ],
)
def test_only_what_may_be_needed_stands_in(chats, keys, kinds):
    loader = load(chats, batch_size=1, **({} if "evaluate" in keys else {"batches_per_epoch": 5}), **keys)
    list(loader)
    assert set(loader.stats()["stand_ins"]) == kinds


def test_texts_get_an_image_only_beside_a_source_that_has_images(tmp_path, chats):
    texts = {"shards": shard_of(tmp_path, *[{"txt": b"a photo of the page"}] * 4), "task": "text"}
    keys = {"rank": 0, "world_size": 2, "batches_per_epoch": 4, "batch_size": 1}
    assert not any("pixel_values" in batch for batch in load([texts], **keys))
    assert all("pixel_values" in batch for batch in load([texts, {"shards": chats}], **keys))


def test_an_evaluation_with_equal_steps_has_them_in_its_filler_too(chats):
    for rank in range(3):
        loader = load(chats, evaluate=True, equal_steps=True, rank=rank, world_size=3, batch_size=1)
        batches = [(batch, loader.filler) for batch in loader]
        assert all({"pixel_values", "pixel_values_videos"} <= batch.keys() for batch, _ in batches)
        assert all((batch["labels"] < 0).all() == filler[0] for batch, filler in batches)
        assert loader.stats()["stand_ins"]["video"] == len(batches) > 1
    assert loader.stats()["filler_rows"]


def test_a_full_packed_row_grows_by_a_fixed_step(tmp_path):
    shard = shard_of(tmp_path, *[members({"messages": [TEXTS[0][0], message("assistant", "cat " * 99)]})] * 2)
    batch = next(iter(load(shard, packing={"max_tokens": 50}, stand_ins=["image"], evaluate=True)))
    assert batch["input_ids"].shape == (2, 50 + 64)
    assert batch["cu_seq_lens_q"].tolist() == [0, 50, 114, 164, 228]


@PACKING
def test_the_llava_format_reaches_the_tower_and_keeps_each_tokens_loss(chats, packing):
    def losses(batch):
        real = torch.arange(batch["images"].shape[1]) < batch["num_images"][:, None]
        borders = {name: batch[name] for name in ("attention_mask", "position_ids") if name in batch}
        pixels = batch["images"][real][:, 0] if real.any() else None
        logits = model_of("llava")(input_ids=batch["input_ids"], pixel_values=pixels, use_cache=False, **borders).logits
        each = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
        return each[batch["labels"][:, 1:] >= 0]

    keys = {"evaluate": True, "packing": packing and {**packing, "block_rows": 1}, "batch_size": 1 if packing else 2}
    keys["balance"] = False  # The first row then holds the first chats, which have no image.
    loader = load_neva(chats, stand_ins=["image"], **keys)
    batch, bare = next(iter(loader)), next(iter(load_neva(chats, **keys)))
    assert (batch["num_images"].sum(), bare["num_images"].sum(), batch["keys"]) == (1, 0, bare["keys"])
    assert loader.stats()["stand_ins"] == {"image": 1}
    assert not any(each.images for row in LoaderControl(loader).spec.collator.describe(batch) for each in row.parts)
    torch.testing.assert_close(losses(batch), losses(bare), atol=1e-4, rtol=0)
    gradients = torch.autograd.grad(losses(batch).sum(), [*model_of("llava").model.multi_modal_projector.parameters()])
    assert not any(gradient.any() for gradient in gradients)


def test_images_that_keep_their_shape_have_a_stand_in_with_a_size(chats):
    task = {**NEVA, "aspect": {"mode": "keep", "short_side": 32, "long_side": 64}}
    batch = next(iter(load_neva(chats, task, stand_ins=["image"], evaluate=True)))
    assert batch["image_sizes"].tolist() == [[[0, 0]], [[32, 32]]]
    assert (batch["input_ids"] == processor_of("llava").image_token_id).sum() == 4


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["rows", "one_row"])
def test_workers_a_skip_and_a_resume_give_the_same_stand_ins(chats, layout):
    keys = {"rank": 1, "world_size": 2, "batches_per_epoch": 5, "packing": {"max_tokens": 70, "layout": layout}}
    expected, skipping = list(load(chats, **keys))[2:], load(chats, **keys)
    skipping.skip(2)
    with load(chats, workers=2, processes=2, **keys) as resumed:
        resumed.load_state_dict(skipping.state_dict())
        torch.testing.assert_close([*map(dict, resumed)], [*map(dict, expected)], atol=0, rtol=0)
    assert resumed.stats()["stand_ins"]["video"] == 3


@pytest.mark.parametrize(
    "keys",
    [{}, {"packing": True}, {"task": "preference"}, {"task": {"type": "conversation", "prompts_only": True}}],
    ids=["padded", "packed", "pairs", "prompts"],
)
def test_a_language_model_needs_no_image_token_and_gets_no_stand_in(tmp_path, keys):
    rejected = {"rejected_response": "A dog."} if keys.get("task") == "preference" else {}
    texts = shard_of(tmp_path, *(members({"messages": chat, **rejected}) for chat in TEXTS))
    tokenizer = chat_tokenizer(markers=[])
    keys = {"processor": None, "tokenizer": tokenizer, "rank": 1, "world_size": 2, "batches_per_epoch": 1, **keys}
    [batch], [plain] = load(texts, **keys), load(texts, stand_ins=[], **keys)
    assert "USER: Say more" in tokenizer.decode(batch["input_ids"][0])
    assert torch.equal(batch["input_ids"], plain["input_ids"])
    assert not batch["num_images"].any()


def test_an_image_is_an_error_for_a_language_model(chats):
    with pytest.raises(ConfigError, match="no <image> token"):
        list(load(chats, processor=None, tokenizer=chat_tokenizer(markers=[]), evaluate=True, on_task_error="skip"))
