"""The native loader's keywords, and configs as people write and save them."""

import codecs
import inspect
import json

import numpy as np
import pytest
import torch

from flamingo_data import FlamingoDataError, Loader, Skip, Task
from flamingo_data.config.loader import LoaderConfig
from tests.support.shards import caption_shards, jpeg, write_shards
from tests.support.streams import frozen, take
from tests.support.tokenizers import make_tokenizer

CONFIG = """\
# café
task: {type: caption, max_tokens: 16}
sources:
  - shards: "SHARDS"
    weight: 1
batch_size: 4
batches_per_epoch: 2e0
workers: 0
image_processor: {size: 8, mean: 0.5, std: [0.5, 0.5, 0.5]}
"""


@pytest.fixture
def load(captions, tokenizer, tmp_path):
    def load(edit=str, save=str.encode):
        (tmp_path / "config.yaml").write_bytes(save(edit(CONFIG).replace("SHARDS", captions)))
        return Loader.from_config(tmp_path / "config.yaml", tokenizer)

    return load


def test_a_batch_is_a_dict_of_tensors_and_keys(load):
    loader = load()
    batch, _ = loader
    assert len(loader) == 2
    assert list(batch) == ["images", "num_images", "input_ids", "attention_mask", "labels", "keys"]
    assert batch["images"].shape == (4, 1, 3, 8, 8)
    assert batch["images"].abs().max() <= 1
    texts = loader.tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)
    assert texts == [f"photo {key}" for key in batch["keys"]]


def test_labels_are_masked_by_position_when_pad_equals_eos(captions):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    [batch] = Loader(task="caption", sources=captions, batch_size=80, evaluate=True, tokenizer=tokenizer, workers=0)
    assert (batch["labels"] == tokenizer.eos_token_id).sum(1).tolist() == [1] * 80
    assert batch["labels"][batch["attention_mask"] == 0].unique().tolist() == [-100]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.replace("\n", "  \r\n\r\n").encode(),
        lambda text: f"---\n{text}---\n".replace("\n  - ", "\n\xa0\xa0-\xa0").encode(),
    ],
)
def test_a_config_as_editors_save_it_reads_like_a_clean_one(load, save):
    assert frozen(list(load(save=save))) == frozen(list(load()))


def test_json_with_tabs_is_a_config_too(load):
    keys = {"task": "caption", "sources": "SHARDS", "batch_size": 3, "batches_per_epoch": 9}
    assert len(load(lambda _: json.dumps(keys, indent="\t"))) == 9


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size", "batchsize", "Did you mean 'batch_size'"),
        ("batch_size", "Batch_Size", "Did you mean 'batch_size'"),
        ("max_tokens", "max_token", r"task \(caption\). Did you mean 'max_tokens'"),
        ("caption", "captions", "Did you mean 'caption'"),
        ("weight", "wieght", r"sources\[0\]. Did you mean 'weight'"),
        ("shards", "shard", "Did you mean 'shards'"),
        ("size: 8", "sise: 8", "Did you mean 'size'"),
        ("workers: 0", "limits: {pixel: 5}", "Did you mean 'pixels'"),
        ("workers: 0", "packing: {split: true}", "Did you mean 'split_documents'"),
        ("workers: 0", "packing: {max_tokens: 4}", "packing.max_tokens must be at least 16"),
        ("workers: 0", "workers: many", "workers must be a whole number"),
        ("workers: 0", "workers: true", "workers must be a whole number, not True"),
        ("workers: 0", "processes: 5", "processes is 5, but workers is 4"),
        ("workers: 0", "workers: 0\nprocesses: 1", "each process needs a worker"),
        ("workers: 0", "limits: {retries: -1}", "limits.retries must be at least 0"),
        ("workers: 0", "limits: 3", "limits must be a mapping"),
        ("workers: 0", "packing: {block_rows: 0}", "packing.block_rows must be at least 1"),
        ("workers: 0", "epoch_mode: restrat", "epoch_mode cannot be 'restrat'. Did you mean 'restart'"),
        ("0.5, 0.5]", "0.5]", "image_processor.std must be one number, or three"),
        ("0.5, 0.5]", "0, 0.5]", r"image_processor.std\[1\] must be above 0"),
        ("weight: 1", "weight: .nan", r"sources\[0\].weight must be a number"),
        ("weight: 1", "weight: -1", r"sources\[0\].weight must be at least 0"),
        ("weight: 1", "weight: 0", "a weight above 0"),
        ("weight: 1", "members: {jpg: [png, 1.5]}", r"sources\[0\].members.jpg\[1\] must be text"),
        ("weight: 1", "energon: here", r"sources\[0\] needs exactly one of the keys"),
        ("{type: caption, max_tokens: 16}", "{max_tokens: 16}", "'type' is missing in task"),
        ("workers: 0", "batch_size: 8", "line 8: the key 'batch_size' is repeated"),
        ("workers: 0", "a: &a [*a, *a]", "aliases"),
        ("workers: 0", "a: !!python/object/apply:print [1]", "not valid YAML"),
        ("workers: 0", "state_dir: true", "state_dir must be text"),
        ("type: caption", "type: '.a:b'", "cannot be imported"),
        ("# café", "#" + "\u2028" * 20 + "]", "not valid YAML"),
        ("batch_size: 4\n", "", "'batch_size' is missing"),
        ("batches_per_epoch: 2e0", "", "Set batches_per_epoch"),
        ("weight: 1", "weight: 0,5", "weight must be a number"),
        ("    weight", "\tweight", "line 5.*not tabs"),
        ("SHARDS", r"C:\data\x.tar", "Write paths with /"),
        ('shards: "SHARDS"\n    weight: 1', "{shards: SHARDS}", "braces in quotes"),
        ("task: {type: caption, max_tokens: 16}", "", "has no task"),
        (CONFIG, "", "must hold one mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(load, old, new, message):
    with pytest.raises(FlamingoDataError, match=message):
        load(lambda text: text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        ({"nmae": "x"}, "Unknown key 'nmae' in tokenizer. Did you mean 'name'"),
        ({"pad_token": "x"}, "The key 'name' is missing in tokenizer"),
        (["x", {"name": "x", "special_tokens": "<image>"}], r"tokenizer\[1\].special_tokens must be a list"),
        ("/no/such/folder", "Cannot load tokenizer from /no/such/folder"),
    ],
)
def test_a_mistake_in_the_tokenizer_is_named(captions, tokenizer, message):
    with pytest.raises(FlamingoDataError, match=message):
        Loader(sources=captions, tokenizer=tokenizer)


def test_numpys_numbers_and_paths_are_taken(captions, tokenizer, tmp_path):
    keys = {"batch_size": np.int64(2), "batches_per_epoch": np.float32(3), "seed": np.uint8(7), "resampled": np.True_}
    loader = Loader(sources=captions, task="caption", tokenizer=tokenizer, state_dir=tmp_path, workers=0, **keys)
    assert len(list(loader)) == 3
    assert json.loads(json.dumps(loader.state_dict())) == loader.state_dict()


def test_the_keywords_are_the_keys_with_the_same_defaults():
    defaults = {name: each.default for name, each in inspect.signature(Loader).parameters.items()}
    assert defaults.keys() == LoaderConfig.model_fields.keys()
    assert LoaderConfig.of({**defaults, "sources": "data"}) == LoaderConfig.of({"sources": "data"})


def test_a_config_in_another_encoding_or_missing_says_so(load):
    with pytest.raises(FlamingoDataError, match="Save it as UTF-8"):
        load(save=lambda text: text.encode("cp1252"))
    with pytest.raises(FlamingoDataError, match=r"Cannot read nowhere\.yaml"):
        Loader.from_config("nowhere.yaml")


def test_a_config_can_name_its_tokenizer_and_image_processor(tmp_path):
    from transformers import CLIPImageProcessor

    make_tokenizer(markers=False).save_pretrained(tmp_path / "text")
    CLIPImageProcessor(size={"shortest_edge": 12}, crop_size=12).save_pretrained(tmp_path / "image")
    shards = caption_shards(tmp_path, [5, 5])
    (tmp_path / "__len__").write_text("10")
    config = {"task": "caption", "sources": shards, "batch_size": 4, "image_processor": str(tmp_path / "image")}
    with pytest.raises(FlamingoDataError, match="needs a tokenizer"):
        Loader.from_config(config)
    config["tokenizer"] = {"name": str(tmp_path / "text"), "special_tokens": ["<|endofchunk|>", "<image>"]}
    assert [batch["images"].shape for batch in Loader.from_config(config, workers=0)] == [(4, 1, 3, 12, 12)] * 3


class Classify(Task):
    def __init__(self, size=4):
        self.size = size

    def prepare(self, sample):
        label = sample.json()["label"]
        if label is None:
            return Skip("unlabelled")
        return {"pixels": np.array(sample.image().resize((self.size, self.size))), "label": label}

    def options(self):
        return {"size": self.size}


def test_a_users_task_gets_renamed_members_resume_and_statistics(tmp_path):
    shards = write_shards(tmp_path, [20], lambda n: {"left.jpg": jpeg(), "meta": {"label": n if n % 2 else None}})
    source = {"shards": shards, "members": {"jpg": ["right.jpg", ".LEFT.JPG"], "json": "meta"}}
    keys = {
        "task": {"type": f"{__name__}:Classify", "size": 6},
        "sources": [source],
        "batch_size": 1,
        "shuffle": "shards",
        "batches_per_epoch": 10,
    }
    first, second = Loader.from_config(keys), Loader.from_config(keys)
    batches = take(first, 3)
    second.load_state_dict(first.state_dict())
    batches += first
    assert frozen(list(second)) == frozen(batches[3:])
    assert (batches[0]["pixels"].shape, batches[0]["pixels"].dtype) == ((1, 6, 6, 3), torch.uint8)
    assert sorted(int(batch["label"]) for batch in batches) == list(range(1, 20, 2))
    assert first.stats()["skipped"] == {"unlabelled": 10}


@pytest.mark.parametrize("budget", ["max_tokens", "max_images"])
def test_a_packing_budget_of_zero_is_the_default(load, budget):
    by_default = load(lambda text: f"{text}packing: true")
    with_zero = load(lambda text: f"{text}packing: {{{budget}: 0}}")
    assert list(map(frozen, with_zero)) == list(map(frozen, by_default))
    assert with_zero.state_dict() == by_default.state_dict()
