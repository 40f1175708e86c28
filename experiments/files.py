"""Finding a data file in a folder, whatever its compression, or else downloading it."""

import bz2
import gzip
import hashlib
import http.client
import lzma
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from o2grad import O2Error
from o2grad.files import replacing

_UNPACK = {b"\x1f\x8b": gzip.decompress, b"BZh": bz2.decompress, b"\xfd7zXZ": lzma.decompress}
_SUFFIXES = ("", ".gz", ".bz2", ".xz", ".txt")
TIMEOUT = 30


class Remote(NamedTuple):
    """A data file's published name and checksum."""

    name: str
    md5: str


def damaged(path: Path, reason: object) -> O2Error:
    """The error for a file that cannot be used."""
    return O2Error(f"{path} is damaged: {reason}. Delete or replace it, and run again.")


def find(folders: list[Path], remote: Remote) -> Path | None:
    """The file in any of the `folders`, with or without the suffix of a compression."""
    stem = Path(remote.name).stem
    # Some unpackers write `images.idx3-ubyte` for `images-idx3-ubyte`.
    stems = dict.fromkeys([stem, stem.replace("-idx", ".idx")])
    paths = (folder / (name + end) for folder in folders for name in stems for end in _SUFFIXES)
    return next((path for path in paths if path.is_file()), None)


def read(path: Path) -> bytes:
    """A file's contents, decompressed if they start like an archive.

    The suffix cannot be trusted: browsers unpack files and keep their names.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise O2Error(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    try:
        return next((undo(data) for magic, undo in _UNPACK.items() if data.startswith(magic)), data)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise damaged(path, f"it cannot be unpacked ({error})") from error


def download(base: str, remote: Remote, folder: Path) -> Path:
    """Fetch a file from the URL `base` into `folder`. It is kept only if its checksum is right."""
    url, path = f"{base.rstrip('/')}/{remote.name}", folder / remote.name
    remedy = f"Run again, or put the file in {folder} yourself."
    data = bytearray()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=TIMEOUT) as response:
            size = int(response.headers.get("Content-Length", 0)) or None
            with tqdm(desc=remote.name, total=size, unit="B", unit_scale=True) as bar:
                while received := response.read(2**16):
                    data += received
                    bar.update(len(received))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise O2Error(f"Cannot download {url}: {error}. {remedy}") from error
    if (md5 := hashlib.md5(data, usedforsecurity=False).hexdigest()) != remote.md5:
        raise O2Error(f"{url} is damaged: its MD5 checksum is {md5}, not {remote.md5}. {remedy}")
    with replacing(path) as draft:
        draft.write_bytes(data)
    return path
