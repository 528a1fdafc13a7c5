"""Caption cleaning, from none at all to a lossy cleaner for text scraped from the web."""

from __future__ import annotations

import html
import re
import string
from typing import Literal, get_args

from flamingo_data.common import checks

Level = Literal["none", "whitespace", "lower", "canonicalize", "web"]
LEVELS = get_args(Level)

_WITHOUT_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))
# `html.unescape` raises on a number with more digits than `int` accepts.
_ENDLESS_ENTITY = re.compile(r"&#\d{100,};?")

# No pattern can start inside a run that it has just failed on, so none is quadratic.
_TAG = re.compile(r"<(?:!--|/?[a-z])[^<>]*>")
_IDEOGRAPHS = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af]+")
_WEB_NOISE = re.compile(
    r"""
      \b(?:(?:https?|ftp)://|www\.)[!-'*-~]+                                    # URLs, up to a bracket
    | (?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+                                  # mail addresses
    | (?<![\w.-])(?:[\w-]+\.)+(?:com|net|org|edu|gov|info|io|co|ru|cn|de|uk)\b(?:/[!-'*-~]*)?
    | (?<![\w./-])[\w./-]+\.(?:jpe?g|png|gif|webp|bmp|tiff?|svg|eps|pdf|apk|mp4|mov|avi|mkv|webm)\b
    | (?<!\w)@\w+                                                               # handles
    | (?<!\w)\#\d+\b | \b\d{6,}\b | \b[a-z]{1,3}[-_]?\d{4,}[a-z]{0,3}\b         # product codes
    | \b(?=[a-z\d]{6})(?:[a-z]+\d+){2,}[a-z]*\b
    | \b(?:(?:worldwide\ )?free|worldwide)\ (?:shipping|delivery)\b             # shop phrases
    | \b(?:free\ download|download\ free|(?:buy|shop|order)\ now|add\ to\ cart)\b
    | \bclick\ (?:here(?:\ (?:for|to)\ \w+)?|(?:for|to)\ (?:enlarge|zoom|view|details|more))\b
    """,
    re.VERBOSE | re.ASCII,
)
_EMPTY_BRACKETS = re.compile(r"\(\s*\)|\[\s*\]")
_SPACE_BEFORE_MARK = re.compile(r" (?=[,.;:!?](?: |$))")
_REPEATED_SEPARATORS = re.compile(r"([,;:|])(?: ?[,;:|])+")


def clean_text(text: str, level: str = "none", *, keep: str = "", keep_chinese: bool = False) -> str:
    """Clean at one of `LEVELS`. `canonicalize` leaves the string `keep` as it is; `web` heeds `keep_chinese`."""
    if checks.choice("The cleaning level", level, LEVELS) == "none":
        return text
    text = checks.import_extra("ftfy", "video", "Cleaning text").fix_text(text)
    for _ in range(2):
        text = html.unescape(_ENDLESS_ENTITY.sub("\ufffd", text))
    if level == "canonicalize":
        parts = text.split(keep) if keep else [text]
        text = keep.join(part.translate(_WITHOUT_PUNCTUATION).lower() for part in parts)
    elif level == "lower":
        text = text.lower()
    elif level == "web":
        text = _without_web_noise(text.lower(), keep_chinese)
    return _collapsed(text)


def _without_web_noise(text: str, keep_chinese: bool) -> str:
    text = _WEB_NOISE.sub(" ", _collapsed(_TAG.sub(" ", text)))
    if not keep_chinese:
        text = _IDEOGRAPHS.sub(" ", text)
    # Removal leaves the punctuation that stood around the noise.
    text = _SPACE_BEFORE_MARK.sub("", _collapsed(_EMPTY_BRACKETS.sub(" ", text)))
    text = _REPEATED_SEPARATORS.sub(r"\1", text).strip(" ,;:|-")
    return text if any(map(str.isalnum, text)) else ""


def _collapsed(text: str) -> str:
    return " ".join(text.split())
