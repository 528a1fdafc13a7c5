"""What only shows with a CUDA device."""

import pytest
import torch

from flamingo_data import Loader

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture
def keys(documents, tokenizer):
    return {"task": "mmc4", "sources": documents, "batch_size": 4, "batches_per_epoch": 6, "tokenizer": tokenizer}


@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches_reach_the_device_intact(keys, workers):
    copies = []
    with Loader(**keys, workers=workers, pin_memory=True) as loader:
        for batch in loader:
            assert batch["images"].is_pinned()
            assert batch["input_ids"].is_pinned()
            torch.cuda._sleep(10**8)  # The copy then starts after its batch is dropped.
            copies.append(batch["images"].cuda(non_blocking=True))
    for copy, batch in zip(copies, Loader(**keys, workers=0, pin_memory=False)):
        assert torch.equal(copy.cpu(), batch["images"])


def test_normalize_on_the_device_does_not_wait_for_it(keys):
    loader = Loader(**keys, workers=0, uint8_images=True, pin_memory=True)
    batch = next(iter(loader))
    images, counts = batch["images"].cuda(), batch["num_images"]
    loader.normalize(images, counts)  # The first call puts the mean and deviation there.
    torch.cuda.set_sync_debug_mode("error")
    try:
        normalized = loader.normalize(images, counts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(normalized.cpu(), loader.normalize(batch["images"], counts))
