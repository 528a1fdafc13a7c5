"""A text file's bytes as UTF-8, whatever it is packed or saved in."""

from __future__ import annotations

import codecs
from collections.abc import Iterator

from flamingo_data.common.files import encoding_of
from flamingo_data.common.limits import MB
from flamingo_data.errors import ShardError
from flamingo_data.sources.rows.json_reader import BLANK
from flamingo_data.sources.source import unpacked
from flamingo_data.stores.streams import ByteSource, Stream

LEAST_READ_BYTES = 16 * 1024
_MOST_READ_BYTES = MB


class _Transcoded(Stream):
    def __init__(self, source: ByteSource, head: bytes) -> None:
        super().__init__()
        self._texts = codecs.iterdecode(pieces_of(source, 0, 0, head), encoding_of(head), "surrogatepass")
        self._pending = b""

    def _next_piece(self, most: int) -> bytes:
        try:
            self._pending = self._pending or next(self._texts, "").encode(errors="surrogatepass")
        except UnicodeError as error:
            raise ShardError("damaged", f"it is not valid text ({error}); save it as UTF-8") from None
        piece, self._pending = self._pending[:most], self._pending[most:]
        return piece


def as_utf8(source: ByteSource, head_bytes: int, kind: str) -> tuple[ByteSource, bytes]:
    """The text of a file that should be of this `kind`, such as JSON, and its first bytes."""
    source, head = unpacked(source, source.read(0, head_bytes), head_bytes)
    if not encoding_of(head).startswith("utf-8"):
        source = _Transcoded(source, head)
        head = source.read(0, head_bytes)
    if not head:
        raise source.failure or ShardError("empty", "it has zero bytes; write or copy it again")
    if head.lstrip(BLANK).startswith((b"<", b"version https://git-lfs", b"PAR1")):
        raise ShardError("damaged", f"it is not {kind}, and starts with {head[:24]!r}; fetch it again")
    return source, head


def pieces_of(source: ByteSource, offset: int, likely_end: int, head: bytes = b"") -> Iterator[bytes]:
    """The bytes from `offset` on. Past `likely_end`, reads start small again."""
    piece, size = head[offset:], LEAST_READ_BYTES
    while piece := piece or source.read(offset, min(max(0, likely_end - offset) + size, _MOST_READ_BYTES)):
        yield piece
        offset, piece = offset + len(piece), b""
        size = min(4 * size, _MOST_READ_BYTES) if offset > likely_end else size
    if source.failure:
        raise source.failure
