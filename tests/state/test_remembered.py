"""Where the user has set no value, a loaded state's wins over the default."""

import pytest

from flamingo_data import Loader
from flamingo_data.errors import ConfigError, StateError
from tests.support import vlms
from tests.support.shards import write_shards
from tests.support.streams import frozen, number_loader, number_shards, take


@pytest.mark.parametrize(
    "keys",
    [{"seed": 5}, {"resampled": True}, {"window_samples": 3}, {"window_bytes": 4096}, {"epoch_mode": "restart"}],
    ids=str,
)
def test_an_unset_key_takes_the_states_value(tmp_path, keys):
    shards = number_shards(tmp_path, [20, 20])
    first, second = number_loader(shards, **keys), number_loader(shards)
    take(first, 3), second.load_state_dict(first.state_dict())
    assert take(second, 9) == take(first, 9)
    assert second.state_dict() == first.state_dict()


def test_a_key_that_is_set_to_the_default_is_compared(tmp_path):
    shards = number_shards(tmp_path, [20])
    with pytest.raises(StateError, match="seed"):
        number_loader(shards, seed=0).load_state_dict(number_loader(shards, seed=5).state_dict())


def test_a_later_state_does_not_inherit_from_an_earlier_one(tmp_path):
    shards = number_shards(tmp_path, [20])
    loader, plain = number_loader(shards), number_loader(shards)
    loader.load_state_dict(number_loader(shards, seed=5).state_dict())
    loader.load_state_dict(plain.state_dict())
    assert list(loader) == list(plain)


def test_options_of_tasks_and_of_packing(captions, documents, tokenizer):
    def make(caption, packing):
        sources = [{"shards": documents, "task": "mmc4"}, {"shards": captions}]
        keys = {"tokenizer": tokenizer, "image_processor": {"size": 8}, "batch_size": 2, "batches_per_epoch": 4}
        return Loader(sources=sources, task={"type": "caption", **caption}, packing=packing, workers=0, **keys)

    first, second = make({"max_tokens": 5, "flip_probability": 0}, {"block_rows": 2}), make({}, True)
    take(first, 1), second.load_state_dict(first.state_dict())
    assert frozen(take(second, 4)) == frozen(take(first, 4))


@vlms.needs_transformers_5
def test_with_a_processor_the_epoch_mode_is_the_users_or_the_states(tmp_path):
    shards = write_shards(tmp_path, [10], lambda number: {"txt": f"text {number}"})
    keys = {"sources": shards, "task": "text", "processor": vlms.make_processor("llava"), "batch_size": 4, "workers": 0}
    (tmp_path / "__len__").write_text("10")
    endless, whole = Loader(epoch_mode="continue", **keys), Loader(**keys)
    assert [sum(endless.filler) for _ in endless] == [0, 0, 0]
    assert [sum(whole.filler) for _ in whole] == [0, 0, 2]
    (resumed := Loader(**keys)).load_state_dict(endless.state_dict())
    assert [resumed.trace() for _ in resumed] == [endless.trace() for _ in endless]


@vlms.needs_transformers_5
def test_with_a_processor_and_no_length_an_epoch_is_a_whole_pass_and_the_log_says_so(tmp_path, caplog):
    shards = write_shards(tmp_path, [10], lambda number: {"txt": f"text {number}"})
    keys = {"sources": shards, "task": "text", "processor": vlms.make_processor("llava"), "batch_size": 4, "workers": 0}
    loader = Loader(epoch_mode="continue", **keys)
    assert [sum(loader.filler) for _ in loader] == [0, 0, 2]
    assert "Epochs are whole passes" in caplog.text
    with pytest.raises(ConfigError, match="Set batches_per_epoch"):
        Loader(epoch_mode="continue", resampled=True, **keys)
