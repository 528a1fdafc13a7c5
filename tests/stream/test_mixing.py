import pytest
import torch

from flamingo_data import FlamingoDataError, Loader, make_labels
from tests.support.flamingo import clip_processor
from tests.support.streams import Numbers, number_loader, number_shards


@pytest.mark.parametrize("weights", [(1, 1), (3, 1), (0.7, 0.2, 0.1), (1 / 3, 2 / 3), (5, 3, 2, 7.5)])
def test_shares_follow_the_weights_whatever_is_filtered(weights, tmp_path):
    sources = [
        {
            "shards": number_shards(tmp_path / str(n), [50] * 4, lambda k, n=n: k % (n + 1)),
            "weight": weight,
            "name": str(n),
        }
        for n, weight in enumerate(weights)
    ]
    loader = number_loader(sources, batch_size=8, batches_per_epoch=250)
    list(loader)
    shares = {str(n): 2000 * weight / sum(weights) for n, weight in enumerate(weights)}
    assert loader.stats()["delivered_by_source"] == pytest.approx(shares, rel=0.01)


def test_a_source_of_weight_zero_is_never_opened(tmp_path):
    shards = number_shards(tmp_path, [9])
    assert list(number_loader([{"shards": shards}, {"shards": "nowhere/*.tar", "weight": 0}])) == list(
        number_loader(shards)
    )


def test_captions_and_documents_share_batches_and_keep_their_labels(captions, documents, tokenizer):
    sources = [{"shards": captions, "task": "caption"}, {"shards": documents, "task": "mmc4"}]
    loader = Loader(
        sources=sources, batch_size=8, batches_per_epoch=2, tokenizer=tokenizer, image_processor=clip_processor()
    )
    for batch in loader:
        assert batch["images"].shape == (8, 6, 3, 32, 32)
        assert torch.equal(
            batch["num_images"], (batch["input_ids"] == tokenizer.convert_tokens_to_ids("<image>")).sum(1)
        )
        is_page = ["page" in text for text in tokenizer.batch_decode(batch["input_ids"])]
        assert sum(is_page) == 4
        for ids, labels, interleaved in zip(batch["input_ids"], batch["labels"], is_page):
            assert torch.equal(labels, make_labels(ids, tokenizer, interleaved))


def test_tasks_with_different_batches_do_not_mix(captions, tokenizer):
    with pytest.raises(FlamingoDataError, match="cannot be mixed"):
        number_loader(
            [{"shards": captions, "task": "caption"}, {"shards": captions, "task": Numbers()}], tokenizer=tokenizer
        )
