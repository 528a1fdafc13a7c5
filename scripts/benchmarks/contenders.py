"""The loaders that are compared. Each gives an endless stream of batches whose first item holds the images.

They read, shuffle, decode, resize with bicubic antialiasing, crop, flip, normalise and tokenise.
TurboLoader and the last do less.
"""

from __future__ import annotations

import importlib
from collections.abc import Generator
from typing import Any, NamedTuple

from benchmarks.setting import DataSet, Setting

BASELINE = "open-flamingo"


class Contender(NamedTuple):
    function: str
    kinds: tuple[str, ...] = ("image_text",)
    #: Folders under --peers to import from.
    paths: tuple[str, ...] = ()

    def batches(self, setting: Setting, data: DataSet) -> Generator[Any, None, None]:
        module, name = self.function.split(":")
        return getattr(importlib.import_module(f"benchmarks.{module}"), name)(setting, data)


_BOTH = ("image_text", "mmc4")
CONTENDERS = {
    BASELINE: Contender("peer_loaders:open_flamingo", _BOTH, ("of", "of/open_flamingo/train")),
    "webdataset": Contender("peer_loaders:tuned_webdataset"),
    "energon": Contender("peer_loaders:energon", paths=("energon",)),
    "dali": Contender("peer_loaders:dali", paths=("dali",)),
    "spdl": Contender("native_peers:spdl", paths=("spdl",)),
    "turboloader": Contender("native_peers:turboloader", paths=("turboloader",)),
    "flamingo_data": Contender("own_loaders:default", _BOTH),
    "decode-only": Contender("own_loaders:decode_only", _BOTH),
}
