"""Each published layout of a preference pair, or of a question alone, gives the prompt that it stands for."""

import base64
import json

import pytest

from flamingo_data.task import Sample
from tests.support.chats import context, decode, members, picture, reason, shades, task_of, turns

TEMPLATE = {"start": "{system}", "before_user": "[", "before_answer": "]", "after_answer": "|"}
ENCODED = base64.b64encode(picture(90)).decode()


@pytest.fixture(scope="module")
def pairs():
    return task_of("preference", context(), template=TEMPLATE)


@pytest.fixture(scope="module")
def prompts():
    return task_of("conversation", context(), template=TEMPLATE, prompts_only=True)


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


TEXTS = {"chosen": "good", "rejected": "bad"}
LISTS = {"chosen": [bot("good")], "rejected": [bot("bad")]}
CHATS = {"chosen": [user("q"), bot("good")], "rejected": [user("q"), bot("bad")]}
ROUND = [user("p"), bot("b")]
PAIRS = {
    "RLAIF-V": ({"question": "q", "image_path": "coco/1.jpg", **TEXTS}, [10], "[<image>\nq]"),
    "Orca": ({"system": "S", "question": "q", **TEXTS}, [], "S[q]"),
    "Alpaca": ({"instruction": "Add.", "input": "1 2", "history": [["p", "b"]], **TEXTS}, [], "[p]b|[Add.\n1 2]"),
    "TRL": ({"prompt": [*ROUND, user("q<image>")], **LISTS}, [10], "[p]b|[q<image>]"),
    "TRL's texts": ({"prompt": "q", **TEXTS}, [], "[q]"),
    "whole chats": ({name: ROUND + chat for name, chat in CHATS.items()}, [10], "[<image>\np]b|[q]"),
    "UltraFeedback": ({"prompt": "q", "messages": CHATS["chosen"], **CHATS}, [], "[q]"),
    "turns as text": ({name: json.dumps(each) for name, each in {"prompt": [user("q")], **LISTS}.items()}, [], "[q]"),
    "LLaMA-Factory": (
        {"conversations": turns("<image>q"), **{name: {"from": "gpt", "value": text} for name, text in TEXTS.items()}},
        [10],
        "[<image>q]",
    ),
    "a chat with its answer": ({"messages": CHATS["chosen"], **TEXTS}, [], "[q]"),
    "ms-swift": ({"messages": ROUND + CHATS["chosen"], "rejected_response": "bad"}, [], "[p]b|[q]"),
    "ms-swift's chats": ({"messages": CHATS["chosen"], "rejected_messages": CHATS["rejected"]}, [], "[q]"),
    "ms-swift's short form": ({"query": "q", "response": "good", "rejected_response": "bad"}, [], "[q]"),
    "options": ({"question": "q", "choices": ["x", "y"], **TEXTS}, [], "[q\nA. x\nB. y]"),
}


@pytest.mark.parametrize(("record", "images", "text"), PAIRS.values(), ids=PAIRS)
def test_a_layout_gives_its_pair_and_its_prompt(pairs, prompts, record, images, text):
    prompt, chosen, rejected = pairs.prepare(Sample("key", members(record, *images)))
    assert [decode(pairs, ids) for ids in (prompt.ids, chosen, rejected)] == [text, "good|", "bad|"]
    assert shades(prompt) == images
    assert decode(prompts, prompts.prepare(Sample("key", members(record, *images))).prompt.ids) == text


def test_an_answer_that_is_json_stays_text(pairs):
    answers = ['[{"role": "goalkeeper", "text": "7"}]', '{"box": [1, 2]}']
    _, *ids = pairs.prepare(Sample("key", members({"prompt": "q", "chosen": answers[0], "rejected": answers[1]})))
    assert [decode(pairs, each) for each in ids] == [f"{answer}|" for answer in answers]


@pytest.mark.parametrize(
    ("record", "why"),
    [
        ({"prompt": [user("q")], "completion": [bot("a")], "label": True}, "unpaired_record"),
        ({"messages": CHATS["chosen"], "kto_tag": False}, "unpaired_record"),
        ({"messages": CHATS["chosen"]}, "no_pair"),
        ({"prompt": "q", "rejected": "bad"}, "no_pair"),
        ({"ask": "q", **TEXTS}, "no_question"),
        ({"prompt": "q", "chosen": "good", "rejected": " "}, "no_answer"),
        ({**CHATS, "rejected": [user("q")]}, "no_answer"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "same_answers"),
        ({**CHATS, "rejected": CHATS["chosen"]}, "same_answers"),
        ({**CHATS, "rejected": [user("other"), bot("bad")]}, "different_prompts"),
        ({"prompt": ROUND, **LISTS}, "wrong_roles"),
        ({"prompt": "q", "chosen": "good", "rejected": ["bad", "worse"]}, "unsupported_content"),
        ({"prompt": "q", **LISTS, "chosen": [{**bot("good"), "loss": False}]}, "unsupported_content"),
        ({"prompt": "q", "chosen": "<image>It.", "rejected": "bad"}, "unsupported_content"),
        ({"prompt": "q", **TEXTS, "rejected_images": ["b/2.png"]}, "unused:rejected_images"),
        ({"prompt": "q", **TEXTS, "label": 0}, "unused:label"),
        ({"prompt": [user("other")], **CHATS}, "unused:prompt"),
    ],
)
def test_what_is_no_pair_is_skipped(pairs, record, why):
    assert reason(pairs, Sample("key", members(record, 10))) == why


def test_the_conversation_task_names_the_task_for_pairs():
    task = task_of("conversation", context())
    with pytest.raises(Exception, match=r"preference_record: .*'task: preference'"):
        task.prepare(Sample("key", members({"prompt": "q", **TEXTS})))
    assert "task: preference" in task.advice({"preference_record": 1})


QUESTIONS = {
    "no answer": ({"question_id": 7, "question": "q"}, "[<image>\nq]"),
    "answers of any form": ({"question": "q", "answers": [[1, 2, 3, 4]], "label": 0}, "[<image>\nq]"),
    "LLaVA's benchmarks": ({"question_id": 7, "text": "q"}, "[<image>\nq]"),
    "rounds": ({"conversations": turns("p", "b", "q", "a")}, "[<image>\np]b|[q]"),
    "null": ({"conversations": turns("q", None)}, "[<image>\nq]"),
    "half a round": ({"texts": [{"user": "q"}]}, "[<image>\nq]"),
    "completion": ({"prompt": [user("q")], "completion": [bot("a")], "label": False}, "[<image>\nq]"),
}


@pytest.mark.parametrize(("record", "text"), QUESTIONS.values(), ids=QUESTIONS)
def test_a_prompt_ends_with_the_last_question_and_keeps_its_record(prompts, record, text):
    example = prompts.prepare(Sample("key", members(record, 10)))
    assert (decode(prompts, example.prompt.ids), example.record) == (text, record)


def test_an_image_is_only_captioned_if_its_record_can_hold_no_question(prompts):
    told = task_of("conversation", context(), template=TEMPLATE, prompts_only=True, caption_prompts="Say.")
    unknown = Sample("key", members({"ask": "q"}, 10))
    assert reason(prompts, unknown) == "no_question"
    assert decode(told, told.prepare(unknown).prompt.ids) == "[<image>\nSay.\n]"
    assert prompts.prepare(Sample("key", members({"id": 3}, 10))).record == {"id": 3}
    assert prompts.prepare(Sample("key", {"png": picture(10), "txt": b"A wall."})).record == {"txt": "A wall."}


def test_a_record_comes_without_the_bytes_of_its_media(prompts):
    parts = [{"type": "image", "image": f"data:image/png;base64,{ENCODED}"}, {"type": "text", "text": "q"}]
    example = prompts.prepare(Sample("key", members({"id": 1, "messages": [user(parts)]})))
    assert example.record == {"id": 1, "messages": [user([{"type": "image"}, parts[1]])]}
    assert prompts.prepare(Sample("key", members({"question": "q", "image": ENCODED}))).record == {"question": "q"}


def test_what_would_change_a_prompt_must_still_be_used(prompts):
    assert reason(prompts, Sample("key", members({"question": "q", "screenshot": "a/1.png"}))) == "unused:screenshot"


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize("template", ["v1", "llama_2", "llama_3", "mistral", "yi_34b", "nv_dpo", "tokenizer"])
def test_each_side_has_the_ids_of_its_chat_in_training(kind, template):
    shared = context(kind)
    shared.tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    task, chats = (task_of(name, shared, template=template) for name in ("preference", "conversation"))
    asking, answers = ("<image>What?", "Two dogs.", "Which one?"), {"chosen": "A cat.", "rejected": "(a) the red one"}
    prompt, *sides = task.prepare(Sample("key", members({"conversations": turns(*asking), **answers}, 10)))
    for ids, answer in zip(sides, answers.values()):
        whole = chats.prepare(Sample("key", members({"conversations": turns(*asking, answer)}, 10)))
        assert decode(task, prompt.ids + ids) == decode(task, whole.ids)
        assert whole.labels[-len(ids) - 1 :][:2] == [-100, ids[0]]
        assert whole.ids[-len(ids) :] == ids
