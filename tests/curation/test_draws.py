"""A draw among captions, by the weights in `members`."""

from collections import Counter

import pytest

from flamingo_data.errors import ConfigError, StateError
from tests.curation.test_curation import loader_of
from tests.support.commands import put
from tests.support.shards import write_shards

WEIGHTS = {"json[short]": 1, "json[long]": 3, "alt": 4, "json[spare]": 0}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Of every three samples, the first has all captions, the second a blank `alt`, and the third only the spare."""

    def members_of(n):
        fields = {"short": "short", "long": "long"} if n % 3 < 2 else {"short": " ", "long": None}
        return {"alt": "\n" if n % 3 else "alt", "json": {**fields, "spare": "spare"}}

    return write_shards(tmp_path_factory.mktemp("draws"), [300, 300], members_of)


def captions(loader):
    return dict(example for batch in loader for example in batch)


def drawing(shards, weights=WEIGHTS, **keys):
    return loader_of(shards, {"members": {"txt": weights}}, **{"epoch_mode": "pass", **keys})


def test_captions_that_are_not_blank_come_by_weight_and_anew_in_each_pass(shards):
    loader = drawing(shards)
    passes = [captions(loader) for _ in range(3)]
    counts = [Counter(text for each in passes for n, text in each.items() if n % 3 == kind) for kind in range(3)]
    assert counts[0] == pytest.approx({"short": 75, "long": 225, "alt": 300}, abs=35)
    assert counts[1] == pytest.approx({"short": 150, "long": 450}, abs=35)
    assert counts[2] == {"spare": 600}
    assert passes[0] != passes[1]
    assert captions(drawing(shards, dict(reversed(WEIGHTS.items())))) == passes[0]


def test_evaluation_takes_the_heaviest(shards):
    assert captions(drawing(shards, evaluate=True)) == {n: ["alt", "long", "spare"][n % 3] for n in range(600)}


def test_columns_are_drawn_too(tmp_path):
    rows = "".join(f'{{"key": "{n}", "Short": "short", "long": "{"long" * (n % 2)}"}}\n' for n in range(200))
    put(tmp_path / "rows.jsonl", rows)
    drawn = captions(drawing(str(tmp_path / "rows.jsonl"), {"Short": 1, "long": 1}))
    assert {text for n, text in drawn.items() if n % 2 == 0} == {"short"}
    assert Counter(drawn.values()) == pytest.approx({"short": 150, "long": 50}, abs=15)


def test_a_resume_goes_on_with_the_same_draws_and_notices_other_weights(shards):
    loader, resumed = drawing(shards), drawing(shards)
    loader.skip(100)
    resumed.load_state_dict(state := loader.state_dict())
    assert list(resumed) == list(loader)
    with pytest.raises(StateError, match="members"):
        drawing(shards, {**WEIGHTS, "alt": 5}).load_state_dict(state)


@pytest.mark.parametrize(("weights", "message"), [({"atl": 1, "alt": 1}, "'atl'"), ({"alt": -1}, "alt"), ({}, "txt")])
def test_weights_that_cannot_be_meant_are_refused(shards, weights, message):
    with pytest.raises(ConfigError, match=message):
        drawing(shards, weights)
