"""`keep_turns` drops rounds, and leaves what a chat would be if it had been written without them."""

import json

import pytest

from flamingo_data import Loader
from flamingo_data.errors import ConfigError, StateError
from flamingo_data.task import Sample
from tests.support.chats import context, decode, members, reason, shades, task_of, turns
from tests.support.commands import put
from tests.support.tokenizers import make_tokenizer

TEMPLATE = {"before_user": "[", "before_answer": "]", "after_answer": "|"}
ROUNDS = [{"user": f"q{n}", "assistant": f"a{n}"} for n in range(3)]


@pytest.fixture(scope="module")
def task():
    keep_turns = {"relevance": {"min": 3}, "json[lang]": {"in": "en", "missing": "keep"}}
    return task_of("conversation", context(), template=TEMPLATE, keep_turns=keep_turns)


LATE_IMAGES = turns("q0", "a0", "<image>\nq1", "a1", "<image>\nq2", "a2")
CASES = {
    "all": ({"texts": ROUNDS, "relevance": [3, 4, 5]}, [10], "[<image>\nq0]a0|[q1]a1|[q2]a2|", [10]),
    "first": ({"texts": ROUNDS, "relevance": [1, 4, 5]}, [10, 20], "[<image>\n<image>\nq1]a1|[q2]a2|", [10, 20]),
    "unrated": ({"texts": ROUNDS, "relevance": [3, None, 5]}, [], "[q0]a0|[q2]a2|", []),
    "two lists": ({"texts": ROUNDS, "Relevance": "[1, 3, 3]", "lang": ["en", None, "de"]}, [], "[q1]a1|", []),
    "moved": (
        {"messages": LATE_IMAGES, "relevance": [3, 1, 3]},
        [10, 20],
        "[q0]a0|[<image>\n<image>\nq2]a2|",
        [10, 20],
    ),
    "last": ({"messages": LATE_IMAGES, "relevance": [3, 3, 1]}, [10, 20], "[q0]a0|[<image>\nq1]a1|", [10]),
    "held twice": ({"texts": ROUNDS, "copy": ROUNDS, "relevance": [1, 1, 3]}, [], "[q2]a2|", []),
}


@pytest.mark.parametrize(("record", "images", "text", "shown"), CASES.values(), ids=CASES)
def test_rounds_are_dropped_and_their_images_stay(task, record, images, text, shown):
    example = task.prepare(sample := Sample("key", members(record, *images)))
    assert (decode(task, example.ids), shades(example)) == (text, shown)
    assert sample.notes == ["round_dropped"] * (3 - text.count("|"))


@pytest.mark.parametrize(
    ("ratings", "why"),
    [
        ([1, 2, 2], "keep_turns"),
        (None, "missing"),
        ([3, 3], "wrong_type"),
        (3, "wrong_type"),
        (["x"] * 3, "wrong_type"),
    ],
)
def test_a_chat_without_a_good_round_or_a_fitting_list_is_counted(task, ratings, why):
    assert reason(task, Sample("key", members({"texts": ROUNDS, "relevance": ratings}))) == f"{why}:relevance"


def test_a_table_is_filtered_and_a_resume_notices_another_bound(tmp_path):
    rows = [{"texts": ROUNDS, "system": "Be brief.", "ratings": [n % 5, 3, n % 4]} for n in range(20)]
    put(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)))

    def loader(**more):
        keys = {"tokenizer": make_tokenizer(), "batch_size": 4, "workers": 0, "epoch_mode": "pass"}
        return Loader(sources=str(tmp_path / "rows.jsonl"), task={"type": "conversation", **more}, **keys)

    filtered = loader(keep_turns={"ratings": {"min": 3}})
    assert len(list(filtered)) == 5
    assert filtered.stats()["notes"] == {"round_dropped": 12 + 15}
    assert "task.keep_turns" not in loader().state_dict()["fingerprint"]
    with pytest.raises(StateError, match="keep_turns"):
        loader(keep_turns={"ratings": {"min": 2}}).load_state_dict(filtered.state_dict())
    with pytest.raises(ConfigError, match="tests nothing"):
        loader(keep_turns={"ratings": {}})
