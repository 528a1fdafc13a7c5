"""Folders prepared for Megatron-Energon."""

import functools
import http.server
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import yaml

from flamingo_data import Loader, Task
from flamingo_data.common import checks
from flamingo_data.common.limits import Limits
from flamingo_data.config.sources import EnergonSourceConfig
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.stores.streams import ReadContext
from flamingo_data.task import Sample
from flamingo_data.tasks import make_task
from tests.support.chats import chat_tokenizer, context, decode, picture, shades, turns
from tests.support.shards import jpeg, write_shards, write_tar

CAPTIONS = {"image": "png", "caption": "txt"}
BRIEF = {"type": "conversation", "template": {"before_answer": "|"}, "caption_prompts": ["Go."]}
NEVA = {"type": "interleaved", "format": "neva"}


def dataset(sample_type="CaptioningSample", **keys):
    return {"sample_type": {"__module__": "megatron.energon", "__class__": sample_type}, **keys}


def describe(folder, **files):
    (folder / ".nv-meta").mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / ".nv-meta" / f"{name}.yaml").write_text(content if isinstance(content, str) else yaml.dump(content))
    return folder


def one_sample(folder, settings, members):
    write_tar(folder / "a.tar", [(f"k.{suffix}", value) for suffix, value in members.items()])
    return describe(folder, dataset=settings, split={"split_parts": {"train": ["a.tar"]}})


def source(folder, **options):
    return checks.validate(EnergonSourceConfig, {"energon": folder, **options}).open(Limits(), None)


def records(shards):
    return [record for shard in range(len(shards)) for record in shards.read(shard, 0, ReadContext())]


def keys(shards):
    return [int(record.key) for record in records(shards)]


def read(folder, task, **options):
    (record,) = records(pickle.loads(pickle.dumps(source(folder, **options))))
    task = make_task(task, context())
    example = task.prepare(Sample(record.key, record.read()))
    return decode(task, example.ids), shades(example)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def folder(tmp_path):
    """Keys 0 to 19 in four shards, of which the last is for validation."""
    root = tmp_path / "data"
    write_shards(root / "parts", [5] * 4, lambda n: {"png": picture(n), "txt": f"photo {n}"})
    return describe(
        root,
        dataset=dataset(field_map=CAPTIONS),
        split={
            "split_parts": {"train": ["parts/{000..002}.tar"], "val": ["parts/003.tar"], "test": []},
            "exclude": ["parts/001.tar", "parts/000.tar/{1,3}", "parts/003.tar/19"],
        },
        **{".info": {"shard_counts": {f"parts/00{n}.tar": 5 for n in range(4)}}},
    )


@pytest.mark.parametrize(
    ("sample_type", "field_map", "members", "task", "expected"),
    [
        ("Captioning", CAPTIONS, {"png": picture(7), "txt": "A."}, BRIEF, ("<image>\nGo.\n|A.</s>", [7])),
        (
            "Captioning",
            {"image": "jpg,left.PNG", "caption": "json[alt],json[texts][x],json[texts][-1][en]"},
            {"left.PNG": picture(7), "json": {"texts": ["no", {"en": "A."}]}, "txt": "no"},
            {"type": "caption"},
            ("<image>A.<|endofchunk|></s>", [7]),
        ),
        (
            "VQA",
            {"image": "png", "context": "question.txt", "answers": "json[a]", "answer_weights": "npy"},
            {"png": picture(7), "question.txt": "Q?", "json": {"a": ["no", "yes"]}, "npy": npy([0.0, 1.0])},
            BRIEF,
            ("<image>\nQ?|yes</s>", [7]),
        ),
        (
            "VQA",
            {"image": "png", "context": "question", "answers": "cls"},
            {"png": picture(7), "question": "Q?", "cls": "3"},
            BRIEF,
            ("<image>\nQ?|3</s>", [7]),
        ),
        (
            "Interleaved",
            {"sequence": "json"},
            {"json": ["png", "k.b.png", "B.", "a.png"], "a.png": picture(7), "b.png": picture(8), "png": picture(9)},
            NEVA,
            ("png <image> B. <image>", [8, 7]),
        ),
        (
            "SimilarityInterleaved",
            {"images": "json[i]", "texts": "json[t]", "matched_text_indices": "npy", "similarity_matrix": "pth"},
            {"json": {"i": ["a.png", "b.png"], "t": ["A.", "B."]}, "npy": npy([1, 0])}
            | {"a.png": picture(7), "b.png": picture(8)},
            NEVA,
            ("<image>A.<image>B.</s>", [8, 7]),
        ),
        (
            "SimilarityInterleaved",
            {"images": "png", "texts": "json[conversations]"},
            {"json": {"conversations": turns("<image>Q?", "A.")}, "png": picture(7)},
            BRIEF,
            ("<image>Q?|A.</s>", [7]),
        ),
    ],
)
@pytest.mark.parametrize("old", [False, True])
def test_each_sample_type_reaches_its_task(tmp_path, old, sample_type, field_map, members, task, expected):
    settings = dataset(f"{sample_type}Sample", field_map=field_map, subflavors={"origin": "test"})
    if old:
        settings = {"__module__": "megatron.energon", "__class__": f"{sample_type}Webdataset", "field_map": field_map}
    assert read(one_sample(tmp_path, settings, members), task) == expected


@pytest.mark.parametrize(
    ("field_map", "members", "why"),
    [
        (CAPTIONS, {"png": b""}, "missing_field"),
        ({"image": "png", "caption": "json[a][0]"}, {"png": b"", "json": {"a": "text"}}, "missing_field"),
        ({"image": "png", "caption": "json[a]"}, {"png": b"", "json": {"a": 1}}, "malformed_field"),
        ({"image": "png", "caption": "json[a]"}, {"png": b"", "json": "{"}, "malformed_json"),
        ({"image": "json[a]", "caption": "txt"}, {"txt": "A.", "json": {"a": "../x.png"}}, "missing_image"),
        ({"image": "npy", "caption": "txt"}, {"txt": "A.", "npy": npy([{"pickled": 1}])}, "malformed_field"),
    ],
)
def test_a_sample_that_does_not_fit_its_field_map_is_a_skip(tmp_path, field_map, members, why):
    with pytest.raises(BadSample, match=why):
        read(one_sample(tmp_path, dataset(field_map=field_map), members), BRIEF)


def test_splits_exclusions_and_counts(folder):
    train, val = source(folder), source(folder, split="val")
    assert (keys(train), keys(val)) == ([0, 2, 4, 10, 11, 12, 13, 14], [15, 16, 17, 18])
    assert (train.count_samples(ReadContext()), val.count_samples(ReadContext())) == (8, 4)
    assert [record.key for record in train.read(0, records(train)[1].offset, ReadContext())] == ["2", "4"]
    (folder / ".nv-meta/.info.yaml").unlink()
    assert train.count_samples(ReadContext()) is None


def test_other_files_can_be_named_and_may_come_from_any_editor(folder):
    (folder / ".nv-meta/few.json").write_text(json.dumps({"split_parts": {"train": ["parts/001.tar"]}}), "utf-16")
    text = yaml.dump(dataset(field_map={"image": "png", "caption": "missing"})).replace("\n", "\r\n")
    (folder / ".nv-meta/other.yaml").write_text(text, "utf-8-sig")
    shards = source(folder, split_config="few.json", dataset_config="other.yaml")
    assert keys(shards) == [5, 6, 7, 8, 9]
    with pytest.raises(BadSample, match="caption is mapped to missing"):
        records(shards)[0].read()


def test_the_fingerprint_follows_the_contents_and_not_the_place(folder, tmp_path):
    moved = Path(shutil.copytree(folder, tmp_path / "moved"))
    seen = [source(moved).fingerprint()]
    assert seen == [source(folder).fingerprint()]
    describe(moved, split={"split_parts": {"train": ["parts/000.tar", "parts/002.tar"]}})
    seen.append(source(moved).fingerprint())
    describe(moved, dataset=dataset(field_map={"image": "jpg,png", "caption": "txt"}))
    assert len({*seen, source(moved).fingerprint()}) == 3


def test_a_folder_on_a_web_server(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            shards = source(f"http://127.0.0.1:{server.server_port}/data/?signature=secret")
            assert (keys(shards), shards.count_samples(ReadContext())) == (keys(source(folder)), 8)
            assert "secret" not in shards.label(0)
        finally:
            server.shutdown()


def test_a_sample_loader_runs_only_when_asked(tmp_path):
    settings = dataset("InterleavedSample", sample_loader="sample_loader.py", part_filter="sample_loader.py")
    one_sample(tmp_path, settings, {"json": {"text": "A."}, "png": picture(7)})
    code = f"""
import io, PIL.Image
open({str(tmp_path / "ran")!r}, "w").close()
def sample_loader(raw):
    return dict(sequence=[raw["png"], raw["json"]["text"], PIL.Image.open(io.BytesIO(raw["png"])), raw["__key__"]])
"""
    (tmp_path / ".nv-meta/sample_loader.py").write_text(code)
    with pytest.raises(ConfigError, match="run_sample_loader: true"):
        source(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert read(tmp_path, NEVA, run_sample_loader=True) == ("<image> A. <image> k", [7, 7])
    one_sample(tmp_path, settings, {"png": picture(7)})
    with pytest.raises(BadSample, match="sample_loader_failed: KeyError"):
        read(tmp_path, NEVA, run_sample_loader=True)


def test_a_shard_name_is_never_a_command(folder):
    describe(folder, split={"split_parts": {"train": ["pipe:true"]}})
    assert source(folder).label(0) == f"{folder}/pipe:true"


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {"split": "validation"}, "Did you mean 'val'"),
        ({}, {"split": "test"}, "has no shards"),
        ({}, {"dataset_config": "none.yaml"}, "There is no .*none.yaml"),
        ({"split": {"split_parts": {"train": "a.tar"}}}, {}, "must be a list"),
        ({"split": {"split_parts": {"train": ["{0..99999999999}.tar"]}}}, {}, "limits.shards"),
        ({"dataset": "a: ["}, {}, "cannot be parsed"),
        ({"dataset": "!!python/object/apply:os.getcwd []"}, {}, "cannot be parsed"),
        ({"dataset": {"field_map": CAPTIONS}}, {}, "needs a sample_type"),
        ({"dataset": {"__module__": "mine", "__class__": "VQASample"}}, {}, "mine.VQASample"),
        ({"dataset": dataset("OCRSample", field_map={})}, {}, "types that can be read"),
        ({"dataset": dataset()}, {}, "either a field_map or a sample_loader"),
        ({"dataset": dataset(field_map=CAPTIONS, sample_loader="a.py")}, {}, "not both"),
        ({"dataset": dataset(field_map={**CAPTIONS, "captions": "txt"})}, {}, "Unknown key 'captions'"),
        ({"dataset": dataset(field_map={"image": "png"})}, {}, "'caption' is missing"),
        ({"dataset": dataset(field_map={**CAPTIONS, "caption": "json[a"})}, {}, "Write it like"),
        ({"dataset": dataset(field_map={**CAPTIONS, "image": "jpg,pickle"})}, {}, "could run code"),
        ({"dataset": dataset(sample_loader="none.py")}, {"run_sample_loader": True}, "no such file"),
    ],
)
def test_a_wrong_folder_is_refused(folder, files, options, message):
    with pytest.raises(ConfigError, match=message):
        source(describe(folder, **files), **options)


def test_a_loader_takes_its_epoch_from_the_folder_and_resumes(folder):
    options = {"task": BRIEF, "tokenizer": chat_tokenizer(), "image_processor": {"size": 28}, "batch_size": 2}
    with Loader(sources=[{"energon": folder}], workers=0, **options) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), [batch["keys"] for batch in batches]
    with Loader(sources=[{"energon": folder}], workers=2, **options) as loader:
        loader.load_state_dict(state)
        assert [batch["keys"] for batch in loader] == rest
        assert len(rest) == 3


class Raw(Task):
    def prepare(self, sample):
        images = [np.asarray(sample.image(suffix)).tolist() for suffix in sample if suffix.endswith("jpg")]
        return sample.key, {**(sample.json() if "json" in sample else {"caption": sample.text()}), "images": images}

    def collate(self, examples):
        return [json.dumps(example) for example in examples]


# Prepares each folder with Energon's command, and prints what Energon then reads from each split.
ENERGON = """
import json, pathlib, sys
import numpy, yaml
from megatron.energon import WorkerConfig
from megatron.energon.cli.main import main
from megatron.energon.dataset_config import get_dataset_from_config
from megatron.energon.flavors.webdataset.sample_decoder import SampleDecoder

found = {}
for folder, (sample_type, field_map) in json.loads(sys.argv[1]).items():
    words = ["prepare", folder, "--non-interactive", "--no-progress", "--num-workers", "1", "--split-ratio", "3,1,0"]
    main([*words, "--sample-type", sample_type, "--field-map", json.dumps(field_map)], standalone_mode=False)
    path = pathlib.Path(folder, ".nv-meta/split.yaml")
    path.write_text(yaml.dump({**yaml.safe_load(path.read_text()), "exclude": ["parts/001.tar", "parts/000.tar/2"]}))
    for split in ("train", "val"):
        config = WorkerConfig(rank=0, world_size=1, num_workers=0)
        options = dict(training=False, worker_config=config, decoder=SampleDecoder(image_decode="rgb8"))
        config.worker_activate(0)
        samples = list(get_dataset_from_config(folder, split_part=split, **options).build())
        config.worker_deactivate()
        found[f"{sample_type} {split}"] = {s.__key__: {name: getattr(s, name) for name in field_map} for s in samples}
print(json.dumps(found, default=numpy.ndarray.tolist))
"""


@pytest.mark.peers
def test_energons_own_preparation_gives_the_samples_that_energon_reads(tmp_path):
    field_maps = {
        "CaptioningSample": {"image": "jpg,png", "caption": "json[texts][1]"},
        "VQASample": {"image": "jpg,png", "context": "question.txt", "answers": "json[texts]"},
        "InterleavedSample": {"sequence": "json[texts]"},
        "SimilarityInterleavedSample": {
            "images": "jpg,png",
            "texts": "json[texts]",
            "matched_text_indices": "json[at]",
        },
    }

    def members(n):
        image = {"png": picture(n, 4, 3)} if n % 2 else {"jpg": jpeg(50 + n, (8, 6))}
        return {**image, "json": {"texts": [f"é {n}", f"猫 {n}"], "at": [n % 2]}, "question.txt": f"Why {n}?"}

    for name in field_maps:
        write_shards(tmp_path / name / "parts", [5] * 4, members)
    folders = {str(tmp_path / name): (name, field_map) for name, field_map in field_maps.items()}
    environment = {**os.environ, "PYTHONPATH": str(Path(os.environ["FLAMINGO_PEERS"], "energon"))}
    done = subprocess.run([sys.executable, "-c", ENERGON, json.dumps(folders)], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

    found = json.loads(done.stdout.splitlines()[-1])
    assert [len(samples) for samples in found.values()] == [9, 5] * 4
    for name, theirs in found.items():
        sample_type, split = name.split()
        setting = {"energon": tmp_path / sample_type, "split": split}
        with Loader(sources=[setting], task=Raw(), evaluate=True, batch_size=2, workers=0) as loader:
            ours = dict(json.loads(example) for batch in loader for example in batch)
        assert ours.keys() == theirs.keys()
        assert source(setting["energon"], split=split).count_samples(ReadContext()) == len(theirs)
        for key, fields in theirs.items():
            mine = {**ours[key], "sequence": ours[key].get("texts")}
            mine["image"] = mine["images"] = next(iter(mine["images"]), None)
            assert {field: mine[field] for field in fields} == fields


@pytest.mark.parametrize(
    "exclude",
    [["3"], ["000.tar/3"], ["./parts/000.tar"], ["parts/000.tar/3.png"], ["parts/000/3", "parts/001.tar"], ["x.tar"]],
)
def test_an_exclusion_that_can_match_nothing_is_refused(folder, exclude):
    describe(folder, split={"split_parts": {"train": ["parts/{000..002}.tar"]}, "exclude": exclude})
    with pytest.raises(ConfigError, match=f"{exclude[0]}', which can match no sample"):
        source(folder)


def test_an_exclusion_needs_no_leading_dot_and_may_name_a_shard_that_is_gone(tmp_path):
    write_tar(tmp_path / "a.tar", [(f"./{n}.txt", "text") for n in range(3)])
    split = {"split_parts": {"train": ["a.tar"]}, "exclude": ["a.tar/1", "a.tar/./2", "gone.tar/0"]}
    describe(tmp_path, dataset=dataset(field_map=CAPTIONS), split=split)
    assert [record.key for record in records(source(tmp_path))] == ["./0"]


def test_mapped_audio_is_reported_until_it_is_ignored(tmp_path):
    field_map = {"images": "png", "texts": "json[texts]", "matched_text_indices": "json[at]", "audio": "flac"}
    members = {"png": picture(10), "json": {"texts": ["A cat."], "at": [0]}, "flac": b"fLaC"}
    folder = one_sample(tmp_path, dataset("SimilarityInterleavedSample", field_map=field_map), members)
    keys = {"task": NEVA, "tokenizer": chat_tokenizer(), "batch_size": 1, "workers": 0, "evaluate": True}
    with pytest.raises(ConfigError, match="holds audio"):
        Loader(sources=[{"energon": folder}], **keys)
    assert len(list(Loader(sources=[{"energon": folder, "ignore": "audio"}], **keys))) == 1
