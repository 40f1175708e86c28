"""The file format of a `Spectrum`, which docs/reference.md describes."""

import math
from typing import Any

import torch
from torch import Tensor

from o2grad.curvature import archive
from o2grad.curvature.archive import Tensors, expect
from o2grad.linalg.basis import Basis, Block, KroneckerBlock, Whole
from o2grad.linalg.frame import Frame
from o2grad.linalg.outer_sums import OuterSums

FORMAT = "o2grad.Spectrum"
# Version 2 has a frame in place of a basis. A basis is still saved as version 1.
VERSION = 2

Contents = tuple[Basis | Frame, Tensor, Tensor, float]
"""The basis, the eigenvalues, their vectors' coordinates in the basis, and the tolerance."""


def save(
    path: Any, basis: Basis | Frame, values: Tensor, coordinates: Tensor, tolerance: float
) -> None:
    tensors = {"values": values, "coordinates": coordinates}
    header = {"format": FORMAT, "size": basis.size, "tolerance": tolerance}
    if isinstance(basis, Frame):
        header |= {"version": 2, "bands": _describe_bands(basis, tensors)}
    else:
        header |= {"version": 1, "blocks": _describe_blocks(basis, tensors)}
    archive.save(path, header, tensors)


def _describe_blocks(basis: Basis, tensors: dict[str, Tensor]) -> list[dict[str, Any]]:
    """The header's list of blocks. Their arrays are put into `tensors`."""
    blocks = []
    for index, block in enumerate(basis.blocks):
        fields = dict(vars(block))
        if isinstance(block, KroneckerBlock):
            tensors |= {f"{name}{index}": fields.pop(name) for name in ("inputs", "outputs")}
        blocks.append(fields)
    return blocks


def _describe_bands(frame: Frame, tensors: dict[str, Tensor]) -> list[list[dict[str, Any]]]:
    """The header's list of bands. Their arrays are put into `tensors`."""
    for index, band in enumerate(frame.bands):
        for start, part in band.items():
            tensors |= {f"left{index}_{start}": part.left, f"right{index}_{start}": part.right}
            if part.scale is not None:
                tensors[f"scale{index}_{start}"] = part.scale
    return [
        [
            {"start": start, "transposed": part.transposed, "scaled": part.scale is not None}
            for start, part in band.items()
        ]
        for band in frame.bands
    ]


def load(path: Any, device: torch.device) -> Contents:
    """The arguments of the `Spectrum` in a file, after checking that they fit together."""
    basis, values, coordinates, tolerance = archive.load(path, FORMAT, VERSION, _read)
    return basis.to(values.dtype, device), values.to(device), coordinates.to(device), tolerance


def _read(header: dict[str, Any], tensor: Tensors) -> Contents:
    """The contents of a file of a known version."""
    basis = (_read_basis if header["version"] == 1 else _read_frame)(header, tensor)
    values, coordinates = tensor("values", 1), tensor("coordinates", 2)
    agree = coordinates.shape == (basis.rank, len(values)) and coordinates.dtype == values.dtype
    tolerance = float(header["tolerance"])
    expect(agree and 0 <= tolerance < math.inf, "its sizes disagree")
    return basis, values, coordinates, tolerance


def _read_basis(header: dict[str, Any], tensor: Tensors) -> Basis:
    blocks: list[Block] = []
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
        blocks.append(block)
    _check_places([(block.start, block.size) for block in blocks], header["size"])
    return Basis(header["size"], blocks)


def _read_frame(header: dict[str, Any], tensor: Tensors) -> Frame:
    bands = []
    for index, parts in enumerate(header["bands"]):
        band = {}
        for fields in parts:
            start = fields["start"]
            left, right = tensor(f"left{index}_{start}", 4), tensor(f"right{index}_{start}", 3)
            fits = left.numel() and right.numel() and right.shape[:2] == left.shape[::3]
            scale = tensor(f"scale{index}_{start}", 1) if fields["scaled"] else None
            band[start] = part = OuterSums(left, right, bool(fields["transposed"]), scale)
            fits = fits and (scale is None or len(scale) == part.size)
            expect(bool(fits), "a part's sizes disagree")
        expect(len({part.count for part in band.values()}) == 1, "a band's sizes disagree")
        bands.append(band)
    places = {(start, part.size) for band in bands for start, part in band.items()}
    _check_places(sorted(places), header["size"])
    return Frame(header["size"], bands)


def _check_places(places: list[tuple[int, int]], total: int) -> None:
    """Check that spans, each a start and a size, follow one another within `total` rows."""
    end = 0
    for start, size in places:
        expect(start >= end and size >= 0, "its blocks overlap")
        end = start + size
    expect(end <= total, "its sizes disagree")


def _check(block: KroneckerBlock) -> None:
    (fan_in, columns), (channels, mixed) = block.inputs.shape, block.outputs.shape
    last = sum((size - 1) * step for size, step in zip(block.shape, block.strides, strict=True))
    fits = (block.shape[0], block.shape[1] * block.shape[2]) == (channels, fan_in)
    complete = columns == (fan_in if mixed else block.spanned)
    expect(fits and complete and last == block.size - 1, "a block's sizes disagree")
