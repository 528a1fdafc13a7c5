"""In every family, each token's loss is what it is with its example alone, or packing is refused."""

import copy
import json
import sys

import pytest
import torch
import transformers

from flamingo_data import Loader, check_packing
from flamingo_data.errors import ConfigError
from flamingo_data.formats.processor import adapter
from tests.formats.processor.test_families import CHATS, assert_same, own_batch
from tests.support.clips import clip
from tests.support.newer_vlms import NEWER, RECURRENT, VARIANTS
from tests.support.vlms import FAMILIES, OTHERS, VIDEO, members, message, model_of, pictures, processor_of, shard_of

pytest.importorskip("transformers", minversion="5.27")

EVERY = [*FAMILIES, *OTHERS, *NEWER, *VARIANTS]
WITH_VIDEOS = ["onevision", "smolvlm", "qwen2", "qwen2.5", "qwen3", "qwen3.5", "gemma4", "internvl", "glm4v"]
TEXTS = [[message("user", "Say" + " more" * n), message("assistant", "A photo of the cat. " * n)] for n in (3, 1, 2)]
WATCHED = [message("user", VIDEO, "What happens?"), message("assistant", "Bands move.")]
BOTH = {"stand_ins": ["image", "video"]}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """The texts come first, so that there are batches without an image."""
    samples = [members({"messages": chat}, images) for chat, images in [*((text, []) for text in TEXTS), *CHATS]]
    return shard_of(tmp_path_factory.mktemp("chats"), *samples)


@pytest.fixture
def gpu_kernels(monkeypatch):
    """Puts in what causal-conv1d and flash-linear-attention do with sequences, by running each one alone."""

    def install(name):
        module = sys.modules[type(model_of(name).model.language_model).__module__]
        convolve, recur = module.causal_conv1d_fn, getattr(module, "torch_chunk_gated_delta_rule", None)

        def convolve_each(states, *arguments, seq_idx=None, **options):
            if seq_idx is None:
                return convolve(states, *arguments, **options)
            assert (seq_idx.dtype, seq_idx.shape) == (torch.int32, states[:, 0].shape)
            rows = [
                row.split(ids.unique_consecutive(return_counts=True)[1].tolist(), -1)
                for row, ids in zip(states, seq_idx)
            ]
            return torch.cat([torch.cat([convolve(x[None], *arguments, **options) for x in row], -1) for row in rows])

        def recur_each(query, key, value, g, beta, cu_seqlens=None, seq_idx=None, **options):
            if cu_seqlens is not None and len(query) != 1:
                raise ValueError("The batch size is expected to be 1")
            edges = [0, None] if cu_seqlens is None else cu_seqlens.tolist()
            parts = [[x[:, start:stop] for x in (query, key, value, g, beta)] for start, stop in zip(edges, edges[1:])]
            outputs, states = zip(*(recur(*part, **options) for part in parts))
            return torch.cat(outputs, 1), states[-1]

        monkeypatch.setattr(module, "causal_conv1d_fn", convolve_each)
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", recur_each, raising=False)

    return install


def saved_beside(name, folder, model_type=None):
    """The processor as `from_pretrained` leaves it, knowing its model's folder."""
    processor, config = copy.deepcopy(processor_of(name)), json.loads(model_of(name).config.to_json_string())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": model_type or config["model_type"]}))
    processor.tokenizer.name_or_path = str(folder)
    return processor


def load(shards, processor, **keys):
    keys = {"task": "conversation", "batch_size": 2, "evaluate": True, "workers": 0, **keys}
    return Loader(sources=shards, processor=processor, **keys)


@torch.no_grad()
def token_losses(name, loader):
    """By key, the loss of every token of the example: also of its question, where a leak may hide from the labels."""
    losses = {}
    for batch in loader:
        logits, ids = model_of(name)(**batch).logits, batch["input_ids"]
        each = torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
        outside = torch.ones_like(ids, dtype=torch.bool)
        for key, (row, start, stop) in zip(batch.info.keys, batch.info.spans):
            losses[key], outside[row, start:stop] = each[row, start : stop - 1], False
        assert (batch["labels"][outside] == -100).all()
        assert logits.isfinite().all()
    return losses


def assert_as_alone(name, shard, processor, **keys):
    alone = token_losses(name, load(shard, processor, batch_size=1, **keys))
    longest = 1 + max(map(len, alone.values()))
    for packing in (False, {"max_tokens": longest + 40, "block_rows": 1}, {"max_tokens": longest + 150}):
        loader = load(shard, processor, packing=packing, **BOTH, **keys)
        torch.testing.assert_close(token_losses(name, loader), alone, atol=2e-3, rtol=0)
        yield loader.stats()


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_each_tokens_loss_is_as_alone_when_padded_or_packed_with_stand_ins(name, chats, tmp_path, gpu_kernels):
    if name in RECURRENT:
        gpu_kernels(name)
    processor = saved_beside(name, tmp_path)
    padded, *_ = assert_as_alone(name, chats, processor)
    assert padded["stand_ins"]["image"]
    texts = shard_of(tmp_path, *(members({"messages": text}) for text in TEXTS))
    assert all(stats["stand_ins"]["image"] for stats in assert_as_alone(name, texts, processor))
    assert check_packing(model_of(name), processor) == ("one_row" if name.startswith("qwen3.5") else "rows")


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_VIDEOS)
def test_so_it_is_with_videos_beside_images(name, tmp_path, gpu_kernels):
    if name in RECURRENT:
        gpu_kernels(name)
    film, pictured = {"json": {"messages": WATCHED}, "0.mp4": clip(10)}, members({"messages": CHATS[2][0]}, CHATS[2][1])
    shard = shard_of(tmp_path, film, pictured, film, members({"messages": TEXTS[0]}))
    task = {"type": "conversation", "video": {"frames": 4, "tokens_per_second": 25}}
    for stats in assert_as_alone(name, shard, saved_beside(name, tmp_path), task=task):
        assert (stats["delivered"], stats["skipped_examples"]) == (4, {})


@pytest.mark.slow
def test_glms_frames_as_images_give_the_logits_of_the_processors_video(tmp_path):
    from transformers.video_utils import VideoMetadata

    processor, frames = processor_of("glm4v"), pictures(*[(48, 32)] * 4)
    record = {"messages": [message("user", {**VIDEO, "video": [f"{n}.png" for n in range(4)]}), WATCHED[1]]}
    task = {"type": "conversation", "video": {"frames": 4}}
    [batch] = load(shard_of(tmp_path, members(record, frames)), processor, task=task, batch_size=1)
    chat, metadata = [message("user", VIDEO), WATCHED[1]], VideoMetadata(4, 2.0, frames_indices=[0, 1, 2, 3])
    own = own_batch(processor, [(chat, [])], videos=[[frames]], video_metadata=[[metadata]], do_sample_frames=False)
    assert ("pixel_values_videos" in own, "pixel_values_videos" in batch) == (True, False)
    torch.testing.assert_close(model_of("glm4v")(**batch).logits, model_of("glm4v")(**own).logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", NEWER)
def test_an_example_alone_is_the_processors_own(name, chats):
    for batch, (chat, images) in zip(list(load(chats, processor_of(name), batch_size=1))[len(TEXTS) :], CHATS):
        assert_same(batch, own_batch(processor_of(name), [(chat, images)]), processor_of(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_a_stand_in_gives_the_tower_a_gradient_of_zero(name, chats):
    def gradients(batch):
        names, weights = zip(*model_of(name).named_parameters())
        found = torch.autograd.grad(model_of(name)(**batch).loss, weights, allow_unused=True)
        return {each: gradient for each, gradient in zip(names, found) if gradient is not None}

    texts, *_, pictured = load(chats, processor_of(name), batch_size=3)
    bare, padded = gradients(texts), gradients(next(iter(load(chats, processor_of(name), batch_size=3, **BOTH))))
    assert padded.keys() >= gradients(pictured).keys() > bare.keys()
    expected = {each: bare.get(each, torch.zeros_like(gradient)) for each, gradient in padded.items()}
    torch.testing.assert_close(padded, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_model_without_its_kernels_refuses(name, chats, tmp_path):
    for processor in (processor_of(name), saved_beside(name, tmp_path)):
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            model_of(name)(**next(iter(load(chats, processor, packing=True))))
    with pytest.raises(ConfigError, match="can't keep packed sequences apart"):
        check_packing(model_of(name), processor_of(name))


def test_one_row_holds_the_samples_of_all_rows_and_of_no_filler(chats):
    for rank in range(2):
        keys = {"evaluate": False, "batches_per_epoch": 3, "rank": rank, "world_size": 2}
        rows, joined = (
            load(chats, processor_of("qwen3"), packing={"max_tokens": 160, "layout": each}, **keys)
            for each in ("rows", "one_row")
        )
        for theirs, ours in zip(rows, joined):
            assert (len(ours["input_ids"]), ours.info.keys, ours.info.filler) == (1, theirs.info.keys, [False])
            assert ours["cu_seq_lens_q"].tolist()[: len(ours.info.keys)] == [span.start for span in ours.info.spans]
            assert ours["labels"][ours["labels"] >= 0].tolist() == theirs["labels"][theirs["labels"] >= 0].tolist()
            assert joined.state_dict() == rows.state_dict()
    [whole] = load(chats, processor_of("qwen3"), packing={"layout": "one_row"}, batch_size=4, equal_steps=True)
    assert (len(whole["input_ids"]), len(whole.info.keys)) == (1, len(TEXTS) + len(CHATS))


def test_an_unverified_model_is_refused_until_it_is_checked(chats, tmp_path):
    processor = saved_beside("llava", tmp_path, model_type="vipllava")
    with pytest.raises(ConfigError, match=r"not verified for the model 'vipllava'.*check_packing\(model, processor\)"):
        load(chats, processor, packing=True)
    model = copy.deepcopy(model_of("llava")).train()
    model.model.vision_tower.eval()
    layout = check_packing(model, processor)
    assert (model.training, model.model.vision_tower.training) == (True, False)
    assert "seq_idx" in next(iter(load(chats, processor, packing={"layout": layout})))


def test_an_unverified_processor_is_refused(chats):
    known = processor_of("llava")
    options = {"patch_size": 16, "num_additional_image_tokens": 1, "chat_template": known.chat_template}
    processor = transformers.LlavaNextVideoProcessor(
        transformers.LlavaNextVideoVideoProcessor(), processor_of("next").image_processor, known.tokenizer, **options
    )
    assert load(chats, processor)
    with pytest.raises(ConfigError, match="not verified for LlavaNextVideoProcessor's model"):
        load(chats, processor, packing=True)


def test_an_older_transformers_packs_only_what_is_known_not_to_be_recurrent(chats, tmp_path, monkeypatch):
    known = saved_beside("qwen3", tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.8.0")
    assert load(chats, known, packing=True)
    with pytest.raises(ConfigError, match="may have recurrent layers"):
        load(chats, processor_of("qwen3"), packing=True)


@pytest.mark.slow
def test_the_check_sees_a_token_that_looks_ahead(monkeypatch):
    monkeypatch.setattr(adapter, "_types_by_position", lambda *given: None)
    with pytest.raises(ConfigError, match=r"\d+ of \d+ tokens have another loss"):
        check_packing(model_of("gemma4"), processor_of("gemma4"))


@pytest.mark.slow
def test_the_check_allows_for_the_rounding_of_half_precision():
    assert check_packing(copy.deepcopy(model_of("qwen2.5")).bfloat16(), processor_of("qwen2.5")) == "rows"


@pytest.mark.frameworks
def test_trainer_goes_by_its_model_where_the_processor_does_not_tell(chats, tmp_path, gpu_kernels):
    from flamingo_data.integrations.transformers import Trainer

    def train(model, processor):
        loader = load(chats, processor, packing={"max_tokens": 160}, evaluate=False, batches_per_epoch=2)
        args = transformers.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
        return Trainer(model=model, args=args, train_dataset=loader).train()

    gpu_kernels("qwen3.5")  # They take only one row.
    assert train(copy.deepcopy(model_of("qwen3.5")), processor_of("qwen3.5")).global_step == 2
    other = copy.deepcopy(model_of("llava"))
    other.config.__class__ = type("OtherConfig", (type(other.config),), {"model_type": "other"})
    with pytest.raises(ConfigError, match="not verified for the model 'other'"):
        train(other, processor_of("llava"))
