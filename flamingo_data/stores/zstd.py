"""Unpacks a Zstandard shard as it is read."""

from __future__ import annotations

from flamingo_data.common import checks
from flamingo_data.errors import ShardError
from flamingo_data.stores.streams import ByteSource, Stream

#: A frame, or the skippable frame that pzstd puts first.
ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")

_READ_BYTES = 64 * 1024
# Input is fed in small pieces, since the library returns all output at once, up to 32,000 times as much.
_FEED_BYTES = 4096
_LARGEST_WINDOW_BYTES = 1 << 31  # That of `zstd --long=31`.


class ZstdStream(Stream):
    """The unpacked bytes of `packed`. `head` is what the caller has already read from it."""

    def __init__(self, packed: ByteSource, head: bytes) -> None:
        super().__init__()
        self._library = checks.import_extra("zstandard", "zstd", "Reading Zstandard")
        self._decompressor = self._library.ZstdDecompressor(max_window_size=_LARGEST_WINDOW_BYTES)
        self._frame = self._decompressor.decompressobj()
        self._packed, self._packed_position = packed, len(head)
        self._input, self._output = memoryview(head), memoryview(b"")

    def _next_piece(self, most: int) -> bytes:
        while not self._output:
            if not self._input and not self._refill():
                return b""
            if self._frame.eof:  # Joined files are one stream.
                self._frame = self._decompressor.decompressobj()
            fed = self._input[:_FEED_BYTES]
            try:
                self._output = memoryview(self._frame.decompress(fed))
            except self._library.ZstdError as error:
                raise ShardError("damaged", f"its Zstandard data is corrupt ({error}); copy it again") from None
            self._input = self._input[len(fed) - len(self._frame.unused_data) :]
        piece, self._output = self._output[:most], self._output[most:]
        return bytes(piece)

    def _refill(self) -> bool:
        self._input = memoryview(self._packed.read(self._packed_position, _READ_BYTES))
        self._packed_position += len(self._input)
        if not self._input and (self._packed.failure or not self._frame.eof):
            raise self._packed.failure or ShardError("damaged", "its Zstandard data is cut short; copy it again")
        return bool(self._input)

    def close(self) -> None:
        self._packed.close()
