import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flamingo_data.errors import ConfigError
from flamingo_data.text.cleaning import LEVELS, clean_text


@pytest.mark.parametrize(
    ("text", "whitespace", "canonical"),
    [
        ("A &amp;amp; B\n\tC", "A & B C", "a b c"),
        ("cafÃ© “Hi”", 'café "Hi"', "café hi"),
        ("Red_car, well-lit!", "Red_car, well-lit!", "red car welllit"),
        ("猫，Dog。", "猫,Dog。", "猫dog。"),
        ("<i>x</i> &amp;lt; y", "<i>x</i> < y", "ixi y"),
    ],
)
def test_levels(text, whitespace, canonical):
    assert clean_text(text) == text
    assert clean_text(text, "whitespace") == whitespace
    assert clean_text(text, "lower") == whitespace.lower()
    assert clean_text(text, "canonicalize") == canonical


def test_canonicalize_protects_one_exact_string():
    assert clean_text("A photo of {}.", "canonicalize", keep="{}") == "a photo of {}"
    assert clean_text("A <My_Dog>, a <my_dog>!", "canonicalize", keep="<My_Dog>") == "a <My_Dog> a my dog"


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("<b>Red</b> Car @bob IMG_1.jpg", "red car"),
        ("A cat (https://example.com/a?b=1), asleep", "a cat, asleep"),
        ("Sofa | www.example.com | FREE SHIPPING", "sofa"),
        ("Boots AB12345 #4411 j2d1a2a, buy now", "boots"),
        ("Mail me@example.org or see example.com/cats today", "mail or see today"),
        ("红色 car 汽车", "car"),
        ("IMG_1.jpg.", ""),
    ],
)
def test_web_cleaner_removes_noise(text, cleaned):
    assert clean_text(text, "web") == cleaned


@pytest.mark.parametrize(
    "text", ["a shipping container", "a free kick in 1998, at 1080p.", "3 < 5 and 7 > 2", "a well-lit café", "ねこ"]
)
def test_web_cleaner_keeps_ordinary_words(text):
    assert clean_text(text, "web") == text


def test_chinese_is_kept_on_request():
    assert clean_text("红色 Car @bob", "web", keep_chinese=True) == "红色 car"


@pytest.mark.parametrize("level", LEVELS[1:])
def test_an_endless_entity_is_no_error(level):
    assert clean_text("<b> cat &#" + "9" * 5000 + ";", level).count("cat") == 1


@settings(max_examples=60)
@given(st.text(), st.sampled_from(LEVELS[1:]))
def test_whitespace_is_always_collapsed(text, level):
    cleaned = clean_text(text, level)
    assert cleaned == " ".join(cleaned.split())


def test_an_unknown_level_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'canonicalize'"):
        clean_text("a", "canonical")
