"""The file format of a `Kronecker`, which docs/reference.md describes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from o2grad.curvature import archive
from o2grad.curvature.archive import Tensors, expect
from o2grad.linalg.kronecker import Eigenbasis, Place, Product

FORMAT = "o2grad.Kronecker"
VERSION = 1

Correction = tuple[Eigenbasis, Tensor] | None
"""EKFAC's eigenvalues, with the eigenvectors, which another eigensolver might choose otherwise."""
Contents = tuple[Tensor, int, dict[str, Product], Correction]


def save(
    path: Any, like: Tensor, size: int, blocks: Mapping[str, Product], correction: Correction
) -> None:
    tensors = {"empty": like}

    def describe(prefix: str, index: int, block: Product) -> dict[str, Any]:
        sides = {"rows": block.rows, "columns": block.columns}
        tensors.update({f"{prefix}{index}_{s}": t for s, t in sides.items() if t is not None})
        return block.place._asdict() | {s: 0 if t is None else t.ndim for s, t in sides.items()}

    header = {"format": FORMAT, "version": VERSION, "size": size, "bases": None}
    header["blocks"] = {
        name: describe("factor", index, block) for index, (name, block) in enumerate(blocks.items())
    }
    if correction:
        basis, tensors["values"] = correction
        header["bases"] = [describe("basis", *pair) for pair in enumerate(basis.blocks)]
    archive.save(path, header, tensors)


def load(path: Any, device: torch.device) -> Contents:
    """The contents of a file, after checking that they fit together."""
    like, size, blocks, correction = archive.load(path, FORMAT, VERSION, _read)

    def moved(block: Product) -> Product:
        return Product(block.place, *(None if t is None else t.to(device) for t in block[1:]))

    if correction:
        correction = Eigenbasis([*map(moved, correction[0].blocks)]), correction[1].to(device)
    return like.to(device), size, {name: moved(block) for name, block in blocks.items()}, correction


def _read(header: dict[str, Any], tensor: Tensors) -> Contents:
    like, size = tensor("empty", 1), header["size"]
    expect(type(size) is int and size > 0, "its size is not a positive integer")
    read = partial(_block, tensor, like, size)
    blocks = {
        name: read(f"factor{index}", fields, (2, 3))
        for index, (name, fields) in enumerate(dict(header["blocks"]).items())
    }
    expect(sum(block.place.size for block in blocks.values()) <= size, "its blocks overlap")
    if header["bases"] is None:
        return like, size, blocks, None
    bases = [read(f"basis{index}", fields, (0, 3)) for index, fields in enumerate(header["bases"])]
    values = tensor("values", 1)
    expect((len(values), values.dtype) == (size, like.dtype), "its sizes disagree")
    return like, size, blocks, (Eigenbasis(bases), values)


def _block(
    tensor: Tensors, like: Tensor, size: int, name: str, fields: Any, ndims: tuple[int, ...]
) -> Product:
    place = Place(fields["start"], tuple(fields["shape"]), tuple(fields["strides"]))
    numbers = place.start, *place.shape, *place.strides
    expect(all(type(n) is int and n >= 0 for n in numbers), "a block has no place")
    last = sum((n - 1) * stride for n, stride in zip(place.shape, place.strides, strict=True))
    expect(place.start + last < size, "a block lies outside the matrix")
    (groups, rows, columns, multiple), factors = place.shape, []
    for side, count in ("rows", rows), ("columns", columns * multiple):
        expect((ndim := fields[side]) in ndims, "a block lacks a factor")
        factors.append(factor := tensor(f"{name}_{side}", ndim) if ndim else None)
        wanted = (groups, count, count)[:ndim], like.dtype
        expect(factor is None or (factor.shape, factor.dtype) == wanted, "its sizes disagree")
    return Product(place, *factors)
