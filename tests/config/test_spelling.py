"""A config's values mean what a person reads, whatever YAML 1.1 makes of them."""

import pytest

from flamingo_data import Loader
from flamingo_data.config.files import read_config
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.errors import ConfigError
from tests.config.test_recipes import CONFIGS, folder  # noqa: F401


@pytest.fixture
def read(tmp_path):
    def read(line="", source=""):
        (tmp_path / "c.yaml").write_text(f"{line}\nsources:\n- shards: a.tar\n  {source}\n")
        return LoaderConfig.of(read_config(tmp_path / "c.yaml"))

    return read


@pytest.mark.parametrize("written", ["1000", "01000", '"1000"', "'01000'", "1e3", '"1e3"', "1_000", "1000.0", "+1000"])
def test_numbers(read, written):
    config = read(f"seed: {written}\nlimits: {{pixels: {written}}}", f"weight: {written}")
    assert (config.seed, config.limits.pixels, config.sources[0].weight) == (1000, 1000, 1000)


@pytest.mark.parametrize("written", ["2024", "007", "010", "2024_01", "2024-01-31", "16:9", "1:30.5"])
def test_text_that_looks_like_a_number(read, written):
    assert read(source=f"name: {written}").sources[0].name == written


def test_options_that_pass_through_keep_their_spelling(read):
    options = read('storage_options: {key: 0123, port: "80", retries: 3}').storage_options
    assert options == {"key": "0123", "port": "80", "retries": 3}


def test_truth_in_quotes(read):
    config = read('evaluate: "True"\npin_memory: "false"\npacking: "true"')
    assert (config.evaluate, config.pin_memory, config.packing) == (True, False, True)


@pytest.mark.parametrize(
    ("line", "source", "message"),
    [
        ("seed: 1,000", "", "seed must be a whole number, not '1,000'"),
        ("seed: 1:30", "", "seed must be a whole number"),
        ('seed: "1.5"', "", "seed must be a whole number"),
        ('batch_size: "0"', "", "batch_size must be at least 1"),
        ("", 'weight: "nan"', "weight must be a number"),
        ("", "name: 1.10", "put it in quotes"),
        ("", "name: no", "put it in quotes"),
    ],
)
def test_what_is_in_doubt_is_refused(read, line, source, message):
    with pytest.raises(ConfigError, match=message):
        read(line, source)


def test_a_list_is_named_as_one(tmp_path):
    (tmp_path / "shards.json").write_text('["a.tar"]')
    with pytest.raises(ConfigError, match="If it lists shards"):
        read_config(tmp_path / "shards.json")


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_with_every_number_in_quotes_is_the_same_run(config, folder, tokenizer, monkeypatch):  # noqa: F811
    def quoted(value):
        if isinstance(value, dict):
            return {quoted(key): quoted(item) for key, item in value.items()}
        return list(map(quoted, value)) if isinstance(value, list) else value and str(value)

    monkeypatch.chdir(folder)
    keys = {**read_config(config), **({"sources": "data/laion"} if config.stem == "openflamingo-laion" else {})}
    plain, respelled = (Loader.from_config(each, tokenizer, workers=0).state_dict() for each in (keys, quoted(keys)))
    assert respelled == plain
