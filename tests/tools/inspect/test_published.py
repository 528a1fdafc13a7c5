"""For each published layout, the config that `inspect` writes delivers every sample with no edit."""

import json
import re

import pytest

from flamingo_data import Loader
from tests.stores.conftest import loopback_only, serve  # noqa: F401
from tests.support import servers
from tests.support.commands import put, run, run_json
from tests.support.layouts import LAYOUTS, SAMPLES, shade, write_layouts
from tests.support.vlms import make_processor
from tests.tools.inspect.published import PUBLISHED, write_published

pytestmark = pytest.mark.slow

EXPECTED = {**{name: (layout[1], layout[2]) for name, layout in LAYOUTS.items()}, **PUBLISHED}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    pytest.importorskip("datasets", "4.7")
    pytest.importorskip("av")
    (root := tmp_path_factory.mktemp("published") / "bucket").mkdir()
    write_layouts(root)
    write_published(root)
    return root


@pytest.fixture(scope="module")
def models(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer.save_pretrained(folder / "tokenizer")
    make_processor("qwen2.5").save_pretrained(folder / "processor")
    return folder


@pytest.fixture(autouse=True)
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMINGO_DATA_INDEXES", str(tmp_path / "indexes"))


def inspected(path, folder, *options):
    return run_json("inspect", path, "--output", folder / "data.yaml", *options)


def numbers_in(batch, tokenizer):
    """Of the samples that a batch trains on. A pair's chosen answer has the number."""
    trained = batch["completion_mask"] > 0 if "completion_mask" in batch else batch["labels"] >= 0
    texts = (tokenizer.decode(ids[mask]) for ids, mask in zip(batch["input_ids"], trained))
    return [int(number) for text in texts for number in re.findall(r"cat (\d+)\.", text)]


def delivered(config):
    with Loader.from_config(config, workers=0) as loader:
        numbers = [number for batch in loader for number in numbers_in(batch, loader.tokenizer)]
        assert not loader.stats()["skipped"]
        return sorted(numbers)


@pytest.mark.parametrize("name", EXPECTED)
def test_with_a_processor_every_sample_comes_once(root, models, tmp_path, name):
    found = inspected(root / name, tmp_path, "--processor", models / "processor")
    assert {(each["task"], each["problem"], len(each["ignored"])) for each in found["data_sets"]} == {
        (EXPECTED[name][0], "", 0)
    }
    assert sum(each["samples"] for each in found["data_sets"]) == SAMPLES
    assert [each["first"].rpartition("/")[2] for each in found["unplaced"]] in ([], ["code.zip"], ["shards.txt"], [""])
    assert delivered(tmp_path / "data.yaml") == list(range(SAMPLES))


@pytest.mark.parametrize("name", [name for name, (task, images) in EXPECTED.items() if images and task != "preference"])
def test_with_a_tokenizer_each_sample_has_its_own_images(root, models, tmp_path, name):
    inspected(root / name, tmp_path, "--tokenizer", models / "tokenizer")
    shades = {}
    with Loader.from_config(
        tmp_path / "data.yaml", workers=0, uint8_images=True, image_processor={"size": 28}
    ) as loader:
        for batch in loader:
            for n, images, count in zip(numbers_in(batch, loader.tokenizer), batch["images"], batch["num_images"]):
                shades[n] = [int(image.median()) for image in images[:count]]
    assert shades == {n: [shade(n, image) for image in range(EXPECTED[name][1])] for n in range(SAMPLES)}


def test_clips_with_captions_go_to_the_video_task_if_there_is_no_processor(root, tmp_path):
    inspected(root / "openvid", tmp_path)
    with Loader.from_config(tmp_path / "data.yaml", workers=0) as loader:
        assert {batch["video"].shape[:3] for batch in loader} == {(4, 3, 16)}
        assert (loader.stats()["delivered"], loader.stats()["skipped"]) == (SAMPLES, {})


def test_a_folder_of_them_all_gives_one_config_without_the_pairs(root, models, tmp_path):
    found = inspected(root, tmp_path, "--processor", models / "processor")
    assert {each["task"] for each in found["data_sets"] if each["problem"]} == {"preference"}
    mixable = sum(task != "preference" for task, _ in EXPECTED.values())
    assert delivered(tmp_path / "data.yaml") == sorted([*range(SAMPLES)] * mixable)


@pytest.mark.parametrize("name", ["cauldron", "mint", "nemotron", "llava_video", "rlaif_v"])
def test_validate_gives_the_same_lengths_whatever_is_cut(root, models, name):
    def sources(max_tokens):
        config = run_json("inspect", root / name, "--processor", models / "processor")["config"]
        config["sources"] = [{**it, "task": {"type": it["task"], "max_tokens": max_tokens}} for it in config["sources"]]
        result = run("validate", put(models / "cut.yaml", json.dumps(config)), "--deep", "--jobs", 1, "--json")
        return json.loads(result.out)["deep"][0]["sources"]

    whole, *_ = sources(4096)
    assert 0 < whole["labels"] < whole["tokens"]
    for max_tokens in whole["length"]["p50"] - 2, 8:
        cut, *_ = sources(max_tokens)
        assert (cut["length"]["p50"], cut["length"]["max"]) == (whole["length"]["p50"], whole["length"]["max"])
        assert cut["length"]["samples_cut"] >= 0.5


@pytest.mark.servers
def test_a_bucket(root, models, tmp_path, monkeypatch, serve):  # noqa: F811
    proxy = serve(serve(root.parent, servers.S3).forward)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.S3_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.S3_SECRET)
    for name in "timm", "rated", "swift", "nemotron", "cambrian", "image_folder", "minicpm":
        inspected(f"s3://bucket/{name}", tmp_path, "--processor", models / "processor", "--overwrite")
        assert delivered(tmp_path / "data.yaml") == list(range(SAMPLES)), name
    monkeypatch.chdir(tmp_path)
    for name in "a::pipe:touch ran #0.jsonl", "${AWS_ACCESS_KEY_ID}.jsonl":
        put(root.parent / "odd" / name, '{"text": "A cat."}')
    found = run_json("inspect", "s3://odd", status=1)
    assert ["Rename it" in each["why"] for each in found["unplaced"]] == [True, True]
    assert not (tmp_path / "ran").exists()


def test_a_hub_repository(root, models, tmp_path, monkeypatch, serve):  # noqa: F811
    hub = serve(servers.hub(root / "cauldron", "hf_made_up", cdn=serve(servers.files(root / "cauldron")).url))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setattr(
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    inspected("hf://datasets/owner/name", tmp_path, "--processor", models / "processor")
    assert delivered(tmp_path / "data.yaml") == list(range(SAMPLES))


@pytest.mark.parametrize("path", ["timm/_info.json", "llama_factory_lines/{0..1}.jsonl"])
def test_shards_on_a_web_server(root, models, tmp_path, serve, path):  # noqa: F811
    inspected(f"{serve(servers.files(root)).url}/{path}", tmp_path, "--processor", models / "processor")
    assert delivered(tmp_path / "data.yaml") == list(range(SAMPLES))
