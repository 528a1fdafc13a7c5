"""`flamingo-data schema` accepts what the loader accepts, and marks what an editor should mark."""

import pytest
from jsonschema import Draft202012Validator

from flamingo_data.config.files import read_config
from tests.config.test_recipes import CONFIGS
from tests.released.test_config_keys import KEYS, config
from tests.support.commands import run_json


@pytest.fixture(scope="module")
def editor():
    schema = run_json("schema")
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_fits(editor, path):
    editor.validate(read_config(path))


@pytest.mark.parametrize("name", [name for name in KEYS["loader"] if not name.startswith("get_data")])
def test_every_released_key_fits(editor, name):
    group = KEYS["loader"][name]
    for settings in group["defaults"], *group["others"]:
        editor.validate(config(group, settings))


def test_a_users_task_may_have_any_options(editor):
    editor.validate({"sources": "data", "task": {"type": "mine:Classify", "classes": 10}})


@pytest.mark.parametrize(
    "keys",
    [
        {"batchsize": 1},
        {"batch_size": 0},
        {"task": "captions"},
        {"task": {"type": "caption", "max_token": 8}},
        {"task": {"type": "mmc4", "max_tokens": "many"}},
        {"task": {"type": "conversation", "tempalte": "v1"}},
        {"task": {"type": "video", "num_frame": 8}},
        {"sources": [{"shards": "data", "wieght": 1}]},
        {"sources": [{"shards": "data", "weight": -1}]},
        {"sources": [{"shards": "data", "dataset_config": "val.yaml"}]},
        {"sources": {"manifest": "clips.csv", "task": {"type": "features", "max_lenght": 8}}},
        {"tokenizer": {"nmae": "gpt2"}},
        {"image_processor": {"sise": 8}},
        {"packing": {"split": True}},
        {"limits": {"pixel": 1}},
    ],
    ids=str,
)
def test_a_mistake_does_not_fit(editor, keys):
    assert not editor.is_valid({"sources": "data", **keys})


def test_every_key_of_the_loader_and_its_sources_is_described(editor):
    for model in editor.schema, editor.schema["$defs"]["Limits"], *editor.schema["$defs"]["SourceConfig"]["anyOf"][1:]:
        assert all(key["description"] for key in model["properties"].values())
