"""Each published layout of a chat gives the turns that it stands for."""

import base64
import subprocess
import sys

import pytest

from flamingo_data.task import Sample
from tests.support.chats import context, decode, members, picture, reason, shades, task_of, trained, turns

TEMPLATE = {"before_user": "[", "before_answer": "]", "after_answer": "|"}
ENCODED = base64.b64encode(picture(90)).decode()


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
    ],
)
def test_a_chat_that_says_more_than_is_shown_is_skipped(task, more, why):
    assert reason(task, Sample("key", members({"conversations": turns("q", "a"), **more}))) == why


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
