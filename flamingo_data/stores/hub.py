"""Shards on the Hugging Face hub, as `hf://datasets/OWNER/NAME/FILE`.

Its fsspec driver lists a whole folder to read one file, and never looks again. Plain HTTP needs one request for a
shard, which spares the hub's rate limits, and notices a change.
"""

from __future__ import annotations

from flamingo_data.errors import StoreError
from flamingo_data.stores.http import HttpStream
from flamingo_data.stores.locations import label_of
from flamingo_data.stores.object_stores import Store
from flamingo_data.stores.streams import ObjectFacts, ReadContext


class HubStream(HttpStream):
    def __init__(self, location: str, reading: ReadContext, facts: ObjectFacts | None, hub: Store) -> None:
        super().__init__(location, reading, facts)
        self._hub = hub

    def _address(self) -> tuple[str, str | None]:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        files = self._hub.files
        try:
            file = self._hub.ask(files.resolve_path, self.reading.limits.stall_seconds)
        except FileNotFoundError:
            raise StoreError(
                f"Cannot read {label_of(self.location)}: there is no such repository or revision. "
                "Check that it starts with hf://datasets/, and set HF_TOKEN if it is private."
            ) from None
        if hasattr(file, "repo_id"):
            url = hf_hub_url(
                file.repo_id,
                file.path_in_repo,
                repo_type=file.repo_type,
                revision=file.revision,
                endpoint=files.endpoint,
            )
        else:  # A bucket.
            url = self._hub.ask(files.url, self.reading.limits.stall_seconds)
        return url, build_hf_headers(token=files.token).get("authorization")
