"""What models want. A format turns a document into ids, labels and pixels, and examples into a batch.

Each module here that defines a `Format` is found by itself, so a new one is one file.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flamingo_data.formats.format import Format

PROCESSOR = "processor"


@cache
def formats_by_name() -> dict[str, type[Format]]:
    """Without that of a Hugging Face processor, which is chosen by giving one."""
    from flamingo_data.formats.format import Format

    modules = [f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__) if not each.ispkg]
    values = [each for name in modules for each in vars(importlib.import_module(name)).values()]
    classes = [each for each in values if issubclass(type(each), type)]  # Before Python 3.11, `list[int]` poses as one.
    return {each.name: each for each in classes if issubclass(each, Format) and "name" in vars(each)}
