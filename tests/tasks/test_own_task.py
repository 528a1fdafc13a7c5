"""A user's task, written with public names only."""

import json

import numpy as np
import pytest
import torch
from torchvision import transforms
from transformers import CLIPImageProcessor

from flamingo_data import FlamingoDataError, ImageTask, Loader, PackableTask, Task
from tests.support.commands import put, run_json
from tests.support.flamingo import clip_processor
from tests.support.shards import encode, jpeg, picture, write_tar

SMALL = {"size": 16, "mean": [0.1, 0.5, 0.9], "std": 0.3}


class Calls(Task):
    handed = None

    def __init__(self, image_processor):
        self.image_processor = Calls.handed = image_processor

    def prepare(self, sample):
        return {"image": self.image_processor(sample.image()), "keys": sample.key}


class DoesWithout(Calls):
    def __init__(self, image_processor=None):
        super().__init__(image_processor or transforms.PILToTensor())


class Fused(ImageTask):
    def prepare(self, sample):
        return {"image": self.load_image(sample), "keys": sample.key}


class Forgetful(ImageTask):
    def prepare(self, sample):
        return {"pixels": self.load_image(sample)}


class Tidy(Task):
    def prepare(self, sample):
        return self.finish(sample.text(), "!")

    def finish(self, text, mark):
        return text + mark


class Letters(PackableTask):
    def prepare(self, sample):
        return sample.text()

    def cost(self, example):
        return len(example)

    def collate_packed(self, rows):
        return rows


class Illustrated(ImageTask, PackableTask):
    def prepare(self, sample):
        return sample.text(), self.load_image(sample)

    def cost(self, example):
        return len(example[0]), 1

    def collate_packed(self, rows):
        _, slots = self.budget()
        images = [row[slot][1] if slot < len(row) else None for row in rows for slot in range(slots)]
        counts = np.array([len(row) for row in rows])
        return {"images": self.transform.batch(images, (len(rows), slots)), "num_images": counts}


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    """Sample n has a text of n + 1 letters."""
    path = tmp_path_factory.mktemp("own") / "0.tar"
    samples = [[(f"{n}.txt", b"a" * (n + 1)), (f"{n}.jpg", jpeg(10 * n, seed=n))] for n in range(20)]
    write_tar(path, [member for members in samples for member in members])

    def make(task, **keys):
        task = f"{__name__}:{task.__name__}" if isinstance(task, type) else task
        return Loader(**{"sources": str(path), "task": task, "batch_size": 5, "evaluate": True, "workers": 0, **keys})

    return make


def everything(loader, name="image"):
    with loader:
        return torch.cat([batch[name] for batch in loader])


@pytest.mark.parametrize("processor", [None, SMALL, clip_processor()], ids=["none", "described", "object"])
def test_a_called_processor_and_the_fused_path_give_the_images_of_a_built_in_task(loader, tokenizer, processor):
    built_in = everything(loader("caption", tokenizer=tokenizer, image_processor=processor), "images")[:, 0]
    assert torch.equal(everything(loader(Fused(), image_processor=processor)), built_in)
    assert torch.allclose(everything(loader(Calls, image_processor=processor)), built_in, atol=0.04)


@pytest.mark.parametrize("processor", [clip_processor(), CLIPImageProcessor()], ids=["torchvision", "transformers"])
def test_an_object_is_handed_over_as_it_is(loader, processor):
    loader(Calls, image_processor=processor).close()
    assert Calls.handed is processor


def test_a_task_with_a_default_of_its_own_keeps_it(loader):
    assert everything(loader(DoesWithout)).shape == (20, 3, 40, 48)


@pytest.mark.parametrize(("task", "workers"), [(Calls, 0), (Fused, 0), (Fused(), 2)])
def test_uint8_images_normalise_to_the_same_batch(loader, task, workers):
    raw = loader(task, image_processor=SMALL, uint8_images=True, workers=workers)
    images = everything(raw)
    assert images.dtype == torch.uint8
    assert torch.allclose(raw.normalize(images), everything(loader(task, image_processor=SMALL)), atol=1e-5)


@pytest.mark.parametrize(("task", "processor"), [(Calls(clip_processor()), None), (Calls, CLIPImageProcessor())])
def test_uint8_images_warns_where_it_cannot_apply(loader, task, processor, caplog):
    loader(task, image_processor=processor, uint8_images=True)
    (warning,) = caplog.messages
    assert warning.startswith("uint8_images cannot reach the images of Calls")
    assert "ImageTask" in warning


class OwnBytes(Task):
    def prepare(self, sample):
        return {"image": transforms.PILToTensor()(sample.image())}


def test_a_task_that_makes_its_own_bytes_can_have_them_normalised(loader):
    raw = loader(OwnBytes(), image_processor={"mean": 0.5, "std": 0.5}, uint8_images=True)
    images = everything(raw)
    assert images.dtype == torch.uint8
    assert torch.allclose(raw.normalize(images), images / 127.5 - 1, atol=1e-5)


def test_one_image_task_serves_two_loaders(loader):
    task = Fused()
    small, large = loader(task, image_processor=SMALL), loader(task, image_processor={"size": 24})
    assert (everything(small).shape[-1], everything(large).shape[-1]) == (16, 24)


def test_an_image_task_calls_a_processor_that_cannot_be_fused(loader):
    grey = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    assert torch.equal(everything(loader(Fused, image_processor=grey)), everything(loader(Calls, image_processor=grey)))


def test_loaded_images_never_pass_for_finished_ones(loader):
    with pytest.raises(FlamingoDataError, match="needs its own collate"):
        everything(loader(Forgetful))


def test_packed_rows_are_full_and_what_cannot_fit_is_counted(loader):
    with loader(Letters(), packing={"max_tokens": 18}) as packed:
        rows = [row for batch in packed for row in batch]
    assert sorted(len(text) for row in rows for text in row) == list(range(1, 19))
    assert (len(rows), max(len("".join(row)) for row in rows)) == (10, 18)  # 171 letters need no fewer.
    assert packed.stats()["skipped"] == {"too_large_for_row": 2}


def test_a_packed_task_resumes_exactly_with_workers(loader):
    keys = {"packing": {"max_tokens": 30, "block_rows": 4}, "evaluate": False, "batches_per_epoch": 6, "batch_size": 3}
    with loader(Letters(), **keys) as first, loader(Letters(), **keys, workers=2) as second:
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        assert list(second) == list(batches)
    with pytest.raises(ValueError, match="packing"):
        loader(Letters(), **{**keys, "packing": {"max_tokens": 31, "block_rows": 4}}).load_state_dict(
            first.state_dict()
        )


def test_packed_images_keep_to_max_images(loader):
    with loader(Illustrated(), packing={"max_tokens": 100, "max_images": 3}, image_processor=SMALL) as packed:
        batches = list(packed)
    counts, images = (torch.cat([batch[name] for batch in batches]) for name in ("num_images", "images"))
    assert (counts.sum(), counts.max(), images.shape[1:]) == (20, 3, (3, 3, 16, 16))
    assert torch.equal(images.flatten(2).any(2).sum(1), counts)


@pytest.mark.parametrize(("task", "message"), [(Letters(), "max_tokens"), (Fused(), "PackableTask")])
def test_packing_says_what_a_task_lacks(loader, task, message):
    with pytest.raises(ValueError, match=message):
        loader(task, packing=True)


def test_tasks_that_pack_differently_do_not_mix(loader, captions):
    class Words(Letters):
        def cost(self, example):
            return len(example.split())

    with pytest.raises(ValueError, match="cannot be mixed"):
        loader(
            Letters(), sources=[{"shards": captions}, {"shards": captions, "task": Words()}], packing={"max_tokens": 9}
        )


@pytest.mark.parametrize(("suffix", "kind"), [("gif", "GIF"), ("bmp", "BMP"), ("tiff", "TIFF"), ("jfif", "JPEG")])
def test_every_task_finds_the_rarer_kinds_of_image(loader, tokenizer, tmp_path, suffix, kind):
    write_tar(tmp_path / "0.tar", [("0.txt", b"a cat"), (f"0.{suffix}", encode(picture(), kind))])
    for task in ("caption", "conversation", Calls, Fused):
        with loader(task, sources=str(tmp_path / "0.tar"), tokenizer=tokenizer) as made:
            assert [batch["keys"] for batch in made] == [["0"]]


def test_a_tool_leaves_alone_a_method_that_only_tasks_with_buckets_must_have(captions, tmp_path):
    keys = {"sources": captions, "task": f"{__name__}:Tidy", "batch_size": 4, "batches_per_epoch": 2}
    assert '"accepted": 80' in json.dumps(run_json("validate", put(tmp_path / "a.json", json.dumps(keys)), "--deep"))
