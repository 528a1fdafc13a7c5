"""Shards in `s3://`. s3fs signs and sends each request, on its event loop, and leaves retrying to us."""

from __future__ import annotations

import asyncio
import os
from concurrent import futures
from contextlib import closing
from typing import Any

from flamingo_data.common.limits import MB
from flamingo_data.stores.drivers import CHECK_CREDENTIALS, ListingPage, SharedStore
from flamingo_data.stores.errors import NotFound, Refused, TransientError, causes, error_for_status
from flamingo_data.stores.retries import MinimumRate, answered_stores

_MOST_CONNECTIONS = 32
_OPERATIONS = ("HeadObject", "GetObject", "ListObjectsV2")
# The answer to a HEAD has no body, so its code is only the status.
_EXPIRED_CODES = ("400", "ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_TRANSIENT_CODES = ("InvalidRange", "RequestTimeout", "RequestTimeTooSkewed")


class S3Store(SharedStore):
    def _connect(self, options: dict[str, Any]) -> Any:
        config: dict[str, Any] = {"max_pool_connections": _MOST_CONNECTIONS}
        if "AWS_MAX_ATTEMPTS" not in os.environ:  # botocore has a loop of its own, under s3fs's.
            config["retries"] = {"total_max_attempts": 1}
        files = self.driver(**{**options, "config_kwargs": {**config, **(options.get("config_kwargs") or {})}})
        files.retries = 1
        return files

    def stat(self) -> tuple[Any, ...]:
        answer = self._call("head_object", **self._object())
        return answer["ContentLength"], _tag(answer)

    def is_file(self) -> bool:
        try:
            return "/" in self.path and not self.location.endswith("/") and bool(self.stat())
        except NotFound:
            return False

    def fetch(self, start: int, end: int) -> tuple[bytes, str | None]:
        answer = self._call("get_object", Range=f"bytes={start}-{end - 1}", **self._object())
        return answer["Body"], _tag(answer)

    def page(self, folder: str, stem: str, deep: bool, token: str | None) -> ListingPage:
        bucket, _, prefix = f"{folder}/{stem}".partition("/")
        options = {**({} if deep else {"Delimiter": "/"}), **({"ContinuationToken": token} if token else {})}
        answer = self._call("list_objects_v2", Bucket=bucket, Prefix=prefix, **options)
        return ListingPage(
            [f"{bucket}/{entry['Key']}" for entry in answer.get("Contents", [])],
            [f"{bucket}/{entry['Prefix'][:-1]}" for entry in answer.get("CommonPrefixes", [])],
            answer["NextContinuationToken"] if answer.get("IsTruncated") else None,
        )

    def _object(self) -> dict[str, str]:
        bucket, key, version = self.files.split_path(self.path)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}

    def _call(self, method: str, **parameters: str) -> Any:
        files, pieces = self.files, list[bytes]()

        async def request() -> Any:
            answer = await files._call_s3(method, **parameters, **files.req_kw)  # fsspec's name for the coroutine.
            if "Body" in answer:
                with closing(answer["Body"]) as body:
                    while piece := await body.read(16 * MB):
                        pieces.append(piece)
            return answer

        result = asyncio.run_coroutine_threadsafe(request(), files.loop)
        rate, seconds, counted = MinimumRate(self.limits), self.limits.stall_seconds, 0
        with self.translating_errors():
            try:
                while not futures.wait([result], seconds).done:
                    received = sum(map(len, pieces))
                    rate.note(received - counted, seconds)
                    counted = received
                return {**result.result(), "Body": b"".join(pieces)}
            finally:
                result.cancel()

    def _translated(self, error: Exception) -> Exception:
        text = self.describe(error)
        # Refreshing credentials makes requests too, and what they get says nothing of the object.
        cause: Any = next((each for each in causes(error) if getattr(each, "operation_name", "") in _OPERATIONS), None)
        if cause is None:
            if isinstance(error, TypeError) or type(error).__name__ == "ParamValidationError":
                return Refused(f"{text}. {CHECK_CREDENTIALS}")
            if "credential" in text.lower():
                self.renew_client()
            return TransientError(text)
        code, answer = cause.response.get("Error", {}).get("Code"), cause.response["ResponseMetadata"]
        status, message = answer["HTTPStatusCode"], cause.response.get("Error", {}).get("Message")
        text = (
            f"HTTP {status}" if code in (None, "", str(status)) else self.describe(f"HTTP {status}, {code}: {message}")
        )
        if code in _EXPIRED_CODES or (status == 403 and self.key in answered_stores):
            self.renew_client()
        if code in _EXPIRED_CODES + _TRANSIENT_CODES:
            return TransientError(text)
        return error_for_status(status, text, answer.get("HTTPHeaders", {}), CHECK_CREDENTIALS)


def _tag(answer: dict[str, Any]) -> str | None:
    return str(answer.get("ETag") or answer.get("LastModified") or "") or None
