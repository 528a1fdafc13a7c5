"""Preference pairs, and processors whose chat template has a generation prompt."""

from functools import cache

from tests.support.vlms import IMAGE, make_processor, members, message, pictures

_GENERATION_PROMPT = "{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"


@cache
def asking_processor(name):
    processor = make_processor(name)
    processor.chat_template += _GENERATION_PROMPT
    return processor


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": [message("assistant", chosen)], "rejected": [message("assistant", rejected)]}


_ROUND = [message("system", "Be brief."), message("user", IMAGE, "Look."), message("assistant", "I see.")]
#: Records with their images.
PAIRS = [
    (pair([message("user", IMAGE, "What is it?")], "A cat.", "It is a dog on a mat."), pictures((90, 70))),
    (pair([*_ROUND, message("user", "And", IMAGE, "this?")], "Two of them.", "\nNo"), pictures((40, 100), (64, 64))),
    (pair([message("user", "One and one?")], "Two.", "Three."), []),
]


def numbered_pair(number):
    """Its question has its number. A third have no image."""
    images = pictures((40 + number, 50))[: number % 3]
    record = pair([message("user", *[IMAGE] * len(images), f"Number {number}?")], "A cat.", "A dog, or two.")
    return members({"id": number, **record}, images)
