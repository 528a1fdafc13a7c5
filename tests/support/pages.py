"""Reads a preview as a tree, and looks at it in Chromium."""

from __future__ import annotations

import base64
import io
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from PIL import Image

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


class Node:
    def __init__(self, name, attributes=()):
        self.name, self.attributes, self.children = name, dict(attributes), []

    def walk(self):
        for child in self.children:
            if isinstance(child, Node):
                yield child
                yield from child.walk()

    def all(self, selector):
        """Descendants by a selector such as `img`, `.row` or `span.loss`."""
        name, *classes = selector.split(".")
        named = (node for node in self.walk() if name in ("", node.name))
        return [node for node in named if set(classes) <= set(node.attributes.get("class", "").split())]

    def texts(self, selector):
        return [node.text for node in self.all(selector)]

    @property
    def text(self):
        return "".join(child.text if isinstance(child, Node) else child for child in self.children)

    def pictures(self):
        files = (base64.b64decode(node.attributes["src"].partition(",")[2]) for node in self.all("img"))
        return [np.asarray(Image.open(io.BytesIO(file))) for file in files]


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("document")]

    def handle_starttag(self, name, attributes):
        self.open[-1].children.append(node := Node(name, attributes))
        if name not in ("img", "meta"):
            self.open.append(node)

    def handle_endtag(self, name):
        assert self.open.pop().name == name

    def handle_data(self, text):
        self.open[-1].children.append(text)


def parse(html: str) -> Node:
    parser = _Parser()
    parser.feed(html)
    [document] = parser.open
    return document


def chromium(page: Path, *flags: str) -> subprocess.CompletedProcess:
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), "chromium")
    own = [f"--user-data-dir={page.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [program, *_FLAGS.split(), *own, *flags, page.as_uri()]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120)


def screenshot(page: Path, *flags: str) -> np.ndarray:
    target = page.with_suffix(".png")
    chromium(page, f"--screenshot={target}", "--window-size=1280,800", *flags)
    return np.asarray(Image.open(target).convert("RGB")).astype(int)
