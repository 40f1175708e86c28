"""Versioned ``.npz`` files of tensors with a JSON header, which open without executing anything."""

import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.files import FileError, as_path, replacing
from o2grad.linalg.eigen import all_finite

T = TypeVar("T")
Tensors = Callable[[str, int], Tensor]
"""Gives a file's tensor of finite numbers by its name, if it has that many axes."""

# What NumPy, zipfile and `expect` raise on a damaged file.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, EOFError, OSError, MemoryError, RuntimeError),
    *(SyntaxError, TokenError, zipfile.BadZipFile, zlib.error),
)


def save(path: Any, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a file atomically. The `header` has its ``"format"`` and ``"version"``."""
    arrays: dict[str, Any] = {name: t.detach().cpu().numpy() for name, t in tensors.items()}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, header=np.array(json.dumps(header)), **arrays)


def load(path: Any, format: str, version: int, read: Callable[[dict[str, Any], Tensors], T]) -> T:
    """What `read` makes of a file in this `format`, of a version up to `version`."""
    name, kind = repr(str(path)), format.removeprefix("o2grad.")
    try:
        file = as_path(path).open("rb")
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    try:
        with file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            header = json.loads(str(arrays["header"]))
            expect(header["format"] == format, "its header names another format")
            if header["version"] in range(1, version + 1):
                return read(header, partial(_tensor, arrays))
    except _DAMAGE as error:
        raise O2Error(
            f"{name} is not a whole file from {kind}.save: it is cut off, damaged or of another "
            f"kind ({error}). Copy it again, or save it anew."
        ) from error
    raise O2Error(
        f"{name} has version {header['version']!r} of the format, but this o2grad reads "
        f"versions up to {version}. Upgrade o2grad."
    )


def expect(holds: bool, otherwise: str) -> None:
    """Within `load`, report damage unless a condition holds."""
    if not holds:
        raise ValueError(otherwise)


def _tensor(arrays: Mapping[str, Any], name: str, ndim: int) -> Tensor:
    array = arrays[name]
    with torch.inference_mode(False):
        found = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    sound = found.dtype in (torch.float32, torch.float64) and found.ndim == ndim
    expect(sound and all_finite(found), f"{name} does not hold finite numbers")
    return found
