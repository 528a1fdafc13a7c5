"""Archives of media, written with the standard library."""

import gzip
import zipfile

from tests.support.commands import put
from tests.support.shards import tar_bytes

#: `.0.zip` is a zip without compression.
KINDS = [".tar", ".tar.gz", ".zip", ".0.zip"]


def write_archive(path, files):
    """`files` maps names to bytes. The path's ending tells the kind."""
    if path.suffix != ".zip":
        data = tar_bytes(files.items())
        return put(path, gzip.compress(data) if path.suffix.endswith("gz") else data)
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_STORED if path.name.endswith(".0.zip") else zipfile.ZIP_DEFLATED
    ) as out:
        for name, data in files.items():
            out.writestr(name, data)
    return path
