"""Shards on the Hugging Face hub, as `hf://datasets/OWNER/NAME/FILE`.

Its fsspec driver lists a whole folder to read one file, and never looks again. Plain HTTP needs one request for a
shard, which spares the hub's rate limits, and notices a change.
"""

from __future__ import annotations

from flamingo_data.errors import StoreError
from flamingo_data.stores.connections import origin_of, redirecting_origins
from flamingo_data.stores.drivers import ListingPage, SharedStore
from flamingo_data.stores.errors import NotFound
from flamingo_data.stores.http import HttpStream
from flamingo_data.stores.streams import ObjectFacts, ReadContext, RetryingStream


class HubStore(SharedStore):
    def open(self, reading: ReadContext, facts: ObjectFacts | None) -> RetryingStream:
        return _HubStream(self, reading, facts)

    def page(self, folder: str, stem: str, deep: bool, token: str | None) -> ListingPage:
        page = self._listing(folder, recursive=deep, refresh=True)
        return page._replace(folders=[]) if deep else page

    def address(self) -> tuple[str, dict[str, str]]:
        """The file's HTTP URL, and the headers that hold the user's token."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        files = self.files
        try:
            file = self.ask(files.resolve_path)  # It asks the hub once for each repository.
        except NotFound:
            self.renew_client()  # The driver would remember this answer.
            raise StoreError(
                f"Cannot read {self.label}: there is no such repository or revision. "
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
            url = self.ask(files.url)
        login = build_hf_headers(token=files.token).get("authorization")
        return url, {"Authorization": login} if login else {}


class _HubStream(HttpStream):
    _renews_credentials = True

    def __init__(self, store: HubStore, reading: ReadContext, facts: ObjectFacts | None) -> None:
        super().__init__(store.location, reading, facts, store.key)
        self._store = store

    def _address(self) -> tuple[str, dict[str, str]]:
        url, login = self._store.address()
        redirecting_origins.add(origin_of(url))
        return url, login
