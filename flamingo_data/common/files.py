"""Reading text as people save it, and writing files whole or not at all."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from flamingo_data.errors import ConfigError


def encoding_of(head: bytes) -> str:
    """The encoding that a byte-order mark selects; UTF-8 without one."""
    encoding = json.detect_encoding(head)
    return "utf-8" if encoding.endswith(("-le", "-be")) else encoding  # Those are guesses, which binary data fits too.


def decode_text(data: bytes) -> str:
    """Decode with `\\n` line ends, or raise `UnicodeDecodeError`. Other encodings are never guessed at."""
    text = data.decode(encoding_of(data))
    if "\0" in text:
        raise UnicodeDecodeError("utf-8", b"\0", 0, 1, "NUL bytes, as in UTF-16 without a byte-order mark")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text_file(path: str | os.PathLike[str], most_bytes: int) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise ConfigError(f"{path} is larger than {most_bytes:,} bytes. Is it the right file?")
        return decode_text(data)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Write to a hidden neighbour of `path`, which takes its place once it is complete and on disk."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
