import random

import pytest
import torch

from flamingo_data import FlamingoDataError, Loader
from tests.support.flamingo import clip_processor, grey_levels
from tests.support.shards import document, jpeg, level_at, write_tar
from tests.support.streams import frozen, take
from tests.support.tokenizers import make_tokenizer

IMAGE, END = "<image>", "<|endofchunk|>"


@pytest.fixture
def make(captions, documents, tokenizer):
    sources = [
        {"shards": captions, "task": "caption"},
        {"shards": documents, "task": {"type": "mmc4", "max_tokens": 48}},
    ]
    keys = {"sources": sources, "batch_size": 4, "batches_per_epoch": 7, "workers": 0, "tokenizer": tokenizer}
    return lambda **changes: Loader(**{**keys, **changes}, image_processor=clip_processor(8))


def segments(batch):
    """Each packed example, as its key, ids, labels and images."""
    for row, keys in enumerate(batch["keys"]):
        for segment, key in enumerate(keys, 1):
            tokens = batch["segment_ids"][row] == segment
            assert batch["position_ids"][row, tokens].tolist() == list(range(tokens.sum()))
            images = batch["images"][row, batch["image_segment_ids"][row] == segment]
            yield key, batch["input_ids"][row, tokens].tolist(), batch["labels"][row, tokens].tolist(), images


def test_packed_rows_hold_exactly_the_unpacked_examples(make):
    expected = [
        (key, ids[mask == 1].tolist(), [-100, *labels[mask == 1].tolist()[1:]], frozen(images[:count]))
        for batch in make(evaluate=True)
        for key, ids, mask, labels, images, count in zip(
            *(batch[name] for name in ("keys", "input_ids", "attention_mask", "labels", "images", "num_images"))
        )
    ]
    batches = list(make(evaluate=True, packing={"max_tokens": 96, "max_images": 12, "block_rows": 5}))
    assert sorted((*rest, frozen(images)) for batch in batches for *rest, images in segments(batch)) == sorted(expected)
    assert sum(len(batch["keys"]) for batch in batches) < len(expected) / 3
    for batch in batches:
        assert (batch["input_ids"].shape[1], batch["images"].shape[1]) == (96, 12)
        assert "attention_mask" not in batch
        assert torch.equal(batch["num_images"], (batch["image_segment_ids"] > 0).sum(1))
        assert (batch["labels"][batch["position_ids"] == 0] == -100).all()


def test_captions_alone_pack_too(make, captions):
    [batch] = make(sources=captions, task="caption", packing=True, batches_per_epoch=1)
    assert batch["num_images"].min() > 1


@pytest.mark.parametrize("seed", range(6))
def test_a_packed_stream_resumes_at_any_step_on_any_world_size(seed, make):
    rng = random.Random(seed)
    keys = {"packing": {"block_rows": rng.choice([1, 3, 8]), "split_documents": seed % 2 == 0}, "seed": seed}
    first = make(**keys)
    take(first, rng.randrange(12))
    halves = [make(**keys, rank=rank, world_size=2, batch_size=2, workers=rank) for rank in range(2)]
    for half in halves:
        half.load_state_dict([first.state_dict()])

    def contents(*batches):
        return sorted((*rest, frozen(images)) for batch in batches for *rest, images in segments(batch))

    for whole, *parts in zip(*(take(loader, 10) for loader in (first, *halves))):
        assert contents(whole) == contents(*parts)


@pytest.mark.parametrize("bos", [False, True])
def test_a_split_document_loses_no_chunk_and_keeps_each_image_with_its_text(bos, tmp_path):
    tokenizer = make_tokenizer(bos)
    sentences = [f"part {n}" + " and more" * (n % 4) for n in range(14)]
    shard = write_tar(tmp_path / "0.tar", [("0.json", document(sentences, range(14)[::-1]))])
    task = {"type": "mmc4", "max_tokens": 40, "max_num_images": 3}
    keys = {"tokenizer": tokenizer, "image_processor": clip_processor(8), "evaluate": True, "batch_size": 20}
    loader = Loader(task=task, sources=shard, packing={"split_documents": True}, **keys)
    [batch] = loader
    chunks = []
    for _, ids, _, images in segments(batch):
        opening, *texts = tokenizer.decode(ids).removesuffix(tokenizer.eos_token).split(IMAGE)
        assert opening == (tokenizer.bos_token if bos else "")
        chunks += zip(texts, [round(float(grey_levels(image).mean()) / 5) * 5 for image in images])
    assert sorted(chunks) == sorted((text + END, level_at(n)) for n, text in enumerate(sentences))
    assert (loader.stats()["delivered"], loader.stats()["notes"]) == (1, {})


def test_a_chunk_longer_than_a_row_is_cut_and_counted(make, tokenizer, tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("0.json", document(["lead " * 99, "B.", "long " * 99], (1, 2)))])
    loader = make(
        sources=shard, task={"type": "mmc4", "max_tokens": 20}, evaluate=True, packing={"split_documents": True}
    )
    [batch] = loader
    assert batch["num_images"].tolist() == [1, 1]
    assert any(f"{IMAGE}B.{END}" in text for text in tokenizer.batch_decode(batch["input_ids"]))
    assert loader.stats()["notes"] == {"chunk_cut": 2}


def test_packed_captions_refuse_a_state_from_another_tokenizer(make, captions):
    keys = {"sources": captions, "task": "caption", "packing": True}
    with pytest.raises(FlamingoDataError, match="packing"):
        make(**keys, tokenizer=make_tokenizer(bos=True)).load_state_dict(make(**keys).state_dict())


def test_rows_of_many_images_make_a_short_block(make, captions):
    loader = make(sources=captions, task="caption", packing={"max_tokens": 256, "max_images": 32}, batch_size=1)
    take(loader, 1)
    assert loader.stats()["bytes_read"] < 300 * len(jpeg())
