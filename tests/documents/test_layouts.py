"""Each published layout of a chat gives the turns that it stands for."""

import base64
import json
import subprocess
import sys

import pytest

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from flamingo_data.task import Sample
from tests.support.chats import (
    chat_tokenizer,
    context,
    decode,
    members,
    picture,
    reason,
    shades,
    task_of,
    trained,
    turns,
)
from tests.support.commands import put

TEMPLATE = {"before_user": "[", "before_answer": "]", "after_answer": "|"}
ENCODED = base64.b64encode(picture(90)).decode()
CHOICE = "[<image>\nq\nA. x\nB. y]B|"


@pytest.fixture(scope="module")
def task():
    return task_of("conversation", context(), template=TEMPLATE)


def asking(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "a"}]}


LAYOUTS = {
    "alpaca": ({"instruction": "Add.", "input": "1 2", "output": "3"}, [], "[Add.\n1 2]3|", []),
    "alpaca without input": ({"instruction": "Add.", "input": "", "output": "3"}, [], "[Add.]3|", []),
    "history": ({"query": "q", "response": "a", "history": [["p", "b"]]}, [], "[p]b|[q]a|", []),
    "history as text": ({"query": "q", "response": "a", "history": '[["p", "b"]]'}, [], "[p]b|[q]a|", []),
    "upper case": ({"Question": "q", "Answer": "a"}, [10], "[<image>\nq]a|", [10]),
    "options": ({"question": "q", "choices": ["x", "y"], "answer": 1}, [10], "[<image>\nq\nA. x\nB. y]B|", [10]),
    "lettered": ({"question": "q", "A": "x", "B": "y", "answer": "A"}, [10], "[<image>\nq\nA. x\nB. y]A|", [10]),
    "listed": ({"question": "A. x B. y", "options": ["x", "y"], "answer": "A"}, [10], "[<image>\nA. x B. y]A|", [10]),
    "printed options": ({"question": "q", "options": "['x', 'y']", "answer": "B"}, [10], CHOICE, [10]),
    "an index as text": ({"question": "q", "options": ["x", "y"], "answer": "1"}, [10], CHOICE, [10]),
    "an index from pandas": ({"question": "q", "options": ["x", "y"], "answer": 1.0}, [10], CHOICE, [10]),
    "digits of an option": (
        {"question": "q", "options": ["1 cm", "2 cm"], "answer": "1"},
        [10],
        "[<image>\nq\nA. 1 cm\nB. 2 cm]1|",
        [10],
    ),
    "NExT-QA": ({"question": "q", "a0": "x", "a1": "y", "answer": 1}, [10], CHOICE, [10]),
    "PMC-VQA": ({"Question": "q", "Choice A": "x", "Choice B": "y", "Answer": "B"}, [10], CHOICE, [10]),
    "numbered from 1": ({"question": "q", "option1": "x", "option2": "y", "answer": "2"}, [10], CHOICE, [10]),
    "MMBench": ({"question": "q", "hint": "nan", "A": "x", "B": "y", "C": "nan", "answer": "B"}, [10], CHOICE, [10]),
    "A-OKVQA": ({"question": "q", "choices": ["x", "y"], "correct_choice_idx": 1}, [10], CHOICE, [10]),
    "MathVista": ({"question": "q", "query": "Hint: a number.\nq", "answer": "1"}, [10], "[<image>\nq]1|", [10]),
    "a reply beside turns": ({"conversations": turns("p", "b", "q"), "response": "a"}, [], "[p]b|[q]a|", []),
    "turns and a text": ({"prompt": json.dumps(turns("q")), "response": "a"}, [], "[q]a|", []),
    "a text and turns": ({"prompt": "q", "completion": str(turns("q", "a")[1:])}, [], "[q]a|", []),
    "OpenHermes": ({"conversations": turns("q", "a"), "avatarUrl": "https://a.example/1.png"}, [], "[q]a|", []),
    "columns": ({"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}, [], "[q]a|", []),
    "typed values": (asking({"type": "text", "value": "q"}), [], "[q]a|", []),
    "named parts": (
        asking({"type": "image", "image": "1.png"}, {"type": "image", "image": "0.png"}, "q"),
        [10, 20],
        "[<image>\n<image>\nq]a|",
        [20, 10],
    ),
    "data URI": (
        asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}, "q"),
        [],
        "[<image>\nq]a|",
        [90],
    ),
    "img tags": ({"conversations": turns("<img>0.png</img>q", "a")}, [10], "[<image>q]a|", [10]),
    "numbered": ({"conversations": turns("<image 2> <image 1>", "a")}, [10, 20], "[<image> <image>]a|", [20, 10]),
    "boxes": (
        {
            "conversations": turns("<image><ref-object>", "<bbox>"),
            "objects": {"ref": ["cat"], "bbox": [[4, 3, 20, 30]]},
        },
        [10],
        "[<image>cat][100, 100, 500, 1000]|",
        [10],
    ),
}


@pytest.mark.parametrize(("record", "images", "text", "shown"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_gives_its_turns(task, record, images, text, shown):
    example = task.prepare(Sample("key", members(record, *images)))
    assert (decode(task, example.ids), shades(example)) == (text, shown)
    assert trained(task, example) == [f"{round_.partition(']')[2]}|" for round_ in text.split("|")[:-1]]


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"label": False}, "preference_record"),
        ({"kto_tag": 0}, "preference_record"),
        ({"options": ["x", "y"]}, "unused:options"),
        ({"screenshot": "shots/1.png"}, "unused:screenshot"),
        ({"earlier": turns("p", "b")}, "unused:earlier"),
        ({"sample_weight": 0}, "unused:sample_weight"),
        ({"option_a": "x", "option_b": "y"}, "unused:option_a"),
        ({"documents": [{"title": "Cats", "text": "They purr."}]}, "unused:documents"),
        ({"chat_template_kwargs": {"custom_instructions": "Rhyme."}}, "unused:chat_template_kwargs"),
        ({"functions": [{"name": "f", "parameters": {}}]}, "unsupported_content"),
    ],
)
def test_a_chat_that_says_more_than_is_shown_is_skipped(task, more, why):
    assert reason(task, Sample("key", members({"conversations": turns("q", "a"), **more}))) == why


@pytest.mark.parametrize(
    ("record", "why"),
    [
        ({"question": "Who?", "input": "Bob ran.", "answer": "Bob"}, "unused:input"),
        ({"conversation": [{"instruction": "Translate.", "input": "rouge", "output": "red"}]}, "unused:input"),
        ({"question": "q", "options": ["x", "y"], "answer": "#N/A"}, "no_answer"),
        (asking({"type": "image", "max_pixels": 1000}, "q"), "unused:max_pixels"),
    ],
)
def test_a_question_that_says_more_than_is_shown_is_skipped(task, record, why):
    assert reason(task, Sample("key", members(record, 10))) == why


@pytest.mark.parametrize(
    "record",
    [
        {"system_message": "S", "instruction": "q", "output": "a"},
        {"meta_instruction": "S", "conversations": turns("q", "a")},
        {"conversation": [{"system": "S", "input": "q", "output": "a"}]},
    ],
)
def test_a_system_prompt_is_found_where_data_sets_keep_it(record):
    task = task_of("conversation", context(), template={**TEMPLATE, "start": "{system}"})
    assert decode(task, task.prepare(Sample("key", members(record))).ids) == "S[q]a|"


def read_rows(path, content, task="conversation", source=(), **options):
    """The batches' texts, and the skips."""
    task = {"type": task, "template": TEMPLATE, **options}
    keys = {"tokenizer": chat_tokenizer(), "batch_size": 1, "workers": 0, "evaluate": True}
    with Loader(sources=[{"shards": str(put(path, content)), **dict(source)}], task=task, **keys) as loader:
        texts = [loader.tokenizer.decode(ids) for batch in loader for ids in batch["input_ids"]]
        return texts, loader.stats()["skipped"]


def test_a_row_needs_no_image_unless_it_may_be_about_one(tmp_path):
    more = [{}, {"id": 7, "context": "c"}, {"imageId": "n1"}, {"question_id": 7}, {"image": None, "hint": "h"}]
    rows = "\n".join(json.dumps({"question": "q", "answer": "a", **each}) for each in more)
    assert read_rows(tmp_path / "a.jsonl", rows) == (["[q]a|", "[c\nq]a|"], {"no_image": 3})


@pytest.mark.parametrize("field", ["article", "story", "table", "subtitles"])
def test_a_question_is_not_trained_without_the_text_that_it_is_about(tmp_path, field):
    given = tmp_path / "a.jsonl", json.dumps({field: "c", "question": "q", "answer": "a"})
    with pytest.raises(ConfigError, match=f"'{field}' holds what the question is about"):
        read_rows(*given)
    assert read_rows(*given, source={"members": {"context": f"json[{field}]"}}) == (["[c\nq]a|"], {})
    assert read_rows(*given, source={"ignore": field}) == (["[q]a|"], {})


@pytest.mark.parametrize("named", ["{}", "json[{}]"])
@pytest.mark.parametrize(
    ("row", "names", "text"),
    [
        ({"problem": "q", "solution": "so a", "answer": "a"}, {"answer": "solution"}, "[q]so a|"),
        ({"t": "q", "o": ["x", "y"], "n": 1}, {"question": "t", "options": "o", "answer": "n"}, "[q\nA. x\nB. y]B|"),
        ({"dialog": turns("q", "a")}, {"conversations": "dialog"}, "[q]a|"),
    ],
)
def test_members_gives_a_chat_its_fields(tmp_path, named, row, names, text):
    source = {"members": {name: named.format(field) for name, field in names.items()}}
    assert read_rows(tmp_path / "a.jsonl", json.dumps(row), source=source) == ([text], {})


def test_a_row_that_lacks_what_members_names_does_not_fall_back_on_its_own_field(tmp_path):
    rows = "\n".join(json.dumps({"question": "q", "answer": "a", "better": better}) for better in ("b", None))
    source = {"members": {"answer": "json[better]"}}
    assert read_rows(tmp_path / "a.jsonl", rows, source=source) == (["[q]b|"], {"no_answer": 1})


@pytest.mark.parametrize("name", ["anser", "response"])
def test_what_members_makes_is_used_or_refused(tmp_path, name):
    given = tmp_path / "a.jsonl", json.dumps({"problem": "q", "better": "b", "answer": "a"})
    source = {"members": {name: "json[better]"}}
    with pytest.raises(ConfigError, match=f"'{name}' holds what 'members' has put"):
        read_rows(*given, source=source)
    assert read_rows(*given, source={**source, "ignore": name}) == (["[q]a|"], {})
    reading = {**source, "map": lambda sample: sample.replace(json={"problem": "q", "answer": sample.text(name)})}
    assert read_rows(*given, source=reading) == (["[q]b|"], {})


def test_turns_and_verdicts_in_a_csv_file_are_no_text(tmp_path):
    asked, good, bad = turns("q"), turns("q", "a")[1:], turns("q", "b")[1:]
    pairs = f'prompt,chosen,rejected\n"{asked}","{good}","{bad}"\n'
    assert read_rows(tmp_path / "pairs.csv", pairs, "preference") == (["[q]a|", "[q]b|"], {})
    rated = "prompt,completion,is_correct\n" + "q,a,TRUE\n" * 32 + "q,b,FALSE\nq,b,0\n"
    assert read_rows(tmp_path / "rated.csv", rated) == (["[q]a|"] * 32, {"unused:is_correct": 2})


def test_what_verl_keeps_for_its_rewards_does_not_stop_a_prompt(tmp_path):
    row = {"prompt": turns("q"), "extra_info": {"question": "q", "answer": "42"}}
    assert read_rows(tmp_path / "a.jsonl", json.dumps(row), prompts_only=True) == (["[q]"], {})


def test_a_dropped_leading_answer_is_noted():
    sample = Sample("key", members({"conversations": [{"from": "gpt", "value": "Hi."}, *turns("q", "a")]}))
    task_of("conversation", context(), template="v1").prepare(sample)
    assert sample.notes == ["leading_answer"]


def test_readers_need_no_torch_and_no_tokenizer():
    code = """
import importlib, sys
from flamingo_data.documents import READERS
for name in READERS.values():
    importlib.import_module(name.partition(":")[0])
assert not {"torch", "transformers", "tokenizers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
