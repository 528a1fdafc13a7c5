"""A loader's position in a `torch.distributed.checkpoint`."""

from __future__ import annotations

import json
from collections.abc import Mapping

from flamingo_data.integrations._shared import all_states
from flamingo_data.loader import Loader, LoaderControl


class LoaderState:
    """A `Stateful` that resumes `loader` on any world size.

    A checkpoint keeps one rank's copy of what is no tensor, and loads only the keys that the new run asks for. So
    every rank gives the same single value, which holds all ranks' states.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def state_dict(self) -> dict[str, str]:
        return {"ranks": json.dumps(all_states(self._loader))}

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        LoaderControl(self._loader).resume(json.loads(state["ranks"]))
