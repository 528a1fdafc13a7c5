"""Where a member lies in its archive, as listings give it and as the index stores it."""

from __future__ import annotations

import struct
from typing import NamedTuple

#: How a member is stored. A zip's starts with a header of its own.
IN_TAR, STORED_IN_ZIP, DEFLATED_IN_ZIP, UNSUPPORTED = range(4)


class MemberPlace(NamedTuple):
    #: The archive's number.
    archive: int
    storage: int
    crc: int
    start: int
    stored_bytes: int
    size: int


#: A `MemberPlace` as bytes.
PLACE = struct.Struct("<IBIQQQ")


class Listed(NamedTuple):
    """Some consecutive members of an archive."""

    names: list[bytes]
    #: A `PLACE` for each.
    places: bytes
    #: How much of the archive is listed by now, from 0 to 1.
    progress: float
