"""The two encodings that stand between a page's first byte and its values: Thrift's, and Parquet's runs of integers."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

#: From an offset and a size, to exactly so many bytes.
Read = Callable[[int, int], bytes]

_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12


class Cursor:
    def __init__(self, read: Read, position: int = 0) -> None:
        self._read, self.position = read, position

    def take(self, size: int) -> bytes:
        self.position += size
        return self._read(self.position - size, size)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number has no end")

    def struct(self) -> dict[int, Any]:
        """The fields of a page header, in Thrift's compact protocol, by their numbers. Statistics are left unread."""
        fields: dict[int, Any] = {}
        number = 0
        while tag := self.take(1)[0]:
            number, kind = number + (tag >> 4) if tag >> 4 else self._signed(), tag & 15
            if kind in (_TRUE, _FALSE):
                fields[number] = kind == _TRUE
            elif kind in (_I16, _I32, _I64):
                fields[number] = self._signed()
            elif kind == _STRUCT:
                fields[number] = self.struct()
            elif kind == _BINARY:
                size = self.varint()
                self.position += size
            else:
                raise ValueError("a page header is corrupt")
        return fields

    def _signed(self) -> int:
        value = self.varint()
        return (value >> 1) ^ -(value & 1)


def unpack_runs(data: bytes, bits: int, count: int) -> list[int]:
    """Levels and dictionary indices: runs that either repeat one value, or pack several in `bits` each."""
    if not bits:
        return [0] * count
    cursor, values = Cursor(lambda offset, size: data[offset : offset + size]), list[int]()
    while len(values) < count:
        length, is_packed = divmod(cursor.varint(), 2)
        if is_packed:
            digits = np.unpackbits(np.frombuffer(cursor.take(length * bits), np.uint8), bitorder="little")
            values += (digits[: len(digits) // bits * bits].reshape(-1, bits) @ (1 << np.arange(bits))).tolist()
        else:
            values += [int.from_bytes(cursor.take((bits + 7) // 8), "little")] * min(length, count)
    return values[:count]
