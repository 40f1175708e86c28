"""The file format of a `Spectrum`, which docs/spectrum.md describes."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.files import FileError, as_path, replacing
from o2grad.linalg.basis import Basis, Block, KroneckerBlock, Whole
from o2grad.linalg.eigen import all_finite

FORMAT = "o2grad.Spectrum"
VERSION = 1

Contents = tuple[Basis, Tensor, Tensor, float]
"""The basis, the eigenvalues, their vectors' coordinates in the basis, and the tolerance."""
# What NumPy, zipfile and the checks here raise on a damaged file.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, EOFError, OSError, MemoryError, RuntimeError),
    *(SyntaxError, TokenError, zipfile.BadZipFile, zlib.error),
)


def save(path: Any, basis: Basis, values: Tensor, coordinates: Tensor, tolerance: float) -> None:
    tensors = {"values": values, "coordinates": coordinates}
    blocks = []
    for index, block in enumerate(basis.blocks):
        fields = dict(vars(block))
        if isinstance(block, KroneckerBlock):
            tensors |= {f"{name}{index}": fields.pop(name) for name in ("inputs", "outputs")}
        blocks.append(fields)
    header = {"format": FORMAT, "version": VERSION, "size": basis.size, "tolerance": tolerance}
    arrays: dict[str, Any] = {name: t.detach().cpu().numpy() for name, t in tensors.items()}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, header=np.array(json.dumps(header | {"blocks": blocks})), **arrays)


def load(path: Any, device: torch.device) -> Contents:
    """The arguments of the `Spectrum` in a file, after checking that they fit together."""
    name = repr(str(path))
    try:
        file = as_path(path).open("rb")
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    try:
        with file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(str(archive["header"]))
            _expect(header["format"] == FORMAT, "its header names another format")
            known = header["version"] == VERSION
            contents = _read(header, archive) if known else None
    except _DAMAGE as error:
        raise O2Error(
            f"{name} is not a whole file from Spectrum.save: it is cut off, damaged or of another "
            f"kind ({error}). Copy it again, or save the spectrum anew."
        ) from error
    if contents is None:
        raise O2Error(
            f"{name} has version {header['version']!r} of the format, but this o2grad reads "
            f"version {VERSION}. Upgrade o2grad."
        )
    basis, values, coordinates, tolerance = contents
    return basis.to(values.dtype, device), values.to(device), coordinates.to(device), tolerance


def _read(header: dict[str, Any], archive: Mapping[str, Any]) -> Contents:
    """The contents of a file of this version. Damage raises one of the `_DAMAGE` errors."""

    def tensor(name: str, ndim: int) -> Tensor:
        array = archive[name]
        with torch.inference_mode(False):
            found = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
        sound = found.dtype in (torch.float32, torch.float64) and found.ndim == ndim
        _expect(sound and all_finite(found), f"{name} does not hold finite numbers")
        return found

    blocks: list[Block] = []
    end = 0
    for index, fields in enumerate(header["blocks"]):
        block: Block
        if "shape" in fields:
            inputs, outputs = tensor(f"inputs{index}", 2), tensor(f"outputs{index}", 2)
            shape, strides = tuple(fields["shape"]), tuple(fields["strides"])
            block = KroneckerBlock(
                fields["start"], shape, strides, fields["spanned"], inputs, outputs
            )
            _check(block)
        else:
            block = Whole(**fields)
        _expect(block.start >= end and block.size >= 0, "its blocks overlap")
        blocks.append(block)
        end = block.start + block.size
    basis, tolerance = Basis(header["size"], blocks), float(header["tolerance"])
    values, coordinates = tensor("values", 1), tensor("coordinates", 2)
    agree = coordinates.shape == (basis.rank, len(values)) and coordinates.dtype == values.dtype
    _expect(agree and end <= basis.size and 0 <= tolerance < math.inf, "its sizes disagree")
    return basis, values, coordinates, tolerance


def _check(block: KroneckerBlock) -> None:
    (fan_in, columns), (channels, mixed) = block.inputs.shape, block.outputs.shape
    last = sum((size - 1) * step for size, step in zip(block.shape, block.strides, strict=True))
    fits = (block.shape[0], block.shape[1] * block.shape[2]) == (channels, fan_in)
    complete = columns == (fan_in if mixed else block.spanned)
    _expect(fits and complete and last == block.size - 1, "a block's sizes disagree")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
