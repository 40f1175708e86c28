"""A sink that writes the Hessian to a `.npy` file as it is computed.

The file is written, not mapped: mapped pages would count as the process's memory, and on a full
disk they would kill the process.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.sinks import Offsets, Sink, indices
from o2grad.linalg.tiles import length, spans
from o2grad.memory.limits import budgeted_limit
from o2grad.memory.sizes import format_bytes
from o2grad.state import interrupts
from o2grad.tuning import tuning


class FileMatrix(Sink):
    """A `size` × `size` matrix in an open file. Raises `OSError` if the disk has no room for it.

    It takes only the tiles that reach the upper triangle, which `finish` then mirrors.
    """

    def __init__(
        self,
        file: BinaryIO,
        size: int,
        dtype: torch.dtype,
        offsets: Offsets,
        wants: Callable[[int, int], bool],
    ) -> None:
        self._file, self._size, self._offsets, self._wants = file, size, offsets, wants
        self._dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
        count = size**2 * dtype.itemsize
        if count > (free := shutil.disk_usage(Path(file.name).parent).free):
            raise OSError(0, f"it needs {format_bytes(count)}, but {format_bytes(free)} is free")
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (size, size)}
        np.lib.format.write_array_header_1_0(file, header)
        self._start = file.tell()
        file.truncate(self._start + count)

    def begin(self, overwritten: bool) -> None:
        """A new file reads as zeros."""

    @property
    def parameters(self) -> set[int]:
        return set(self._offsets)

    def wants(self, row: int, column: int) -> bool:
        return row in self._offsets and column in self._offsets and self._wants(row, column)

    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        rows, columns = (
            indices(part, self._offsets, torch.device("cpu")) for part in (row, column)
        )
        first, last = int(columns.min()), int(columns.max())
        if rows.min() > last:
            return
        tile = values.reshape(len(rows), len(columns)).cpu().numpy()
        places = slice(None) if column.is_row_major else (columns - first).numpy()
        line = np.empty(last + 1 - first, self._dtype)
        for number, entries in zip(rows.tolist(), tile, strict=True):
            if number > last:
                continue
            if untouched and column.is_row_major:
                line[:] = entries
            else:
                self._read(number, first, line)
                line[places] += entries
            self._write(number, first, line)

    def finish(self) -> None:
        """Copy the upper triangle to the lower one, a square at a time."""
        cuts = spans(0, self._size, int(budgeted_limit(tuning.file_tile_entries) ** 0.5))
        for index, rows in enumerate(cuts):
            for columns in cuts[index:]:
                interrupts.deliver()
                square = np.empty((length(rows), length(columns)), self._dtype)
                for number, line in enumerate(square, rows.start):
                    self._read(number, columns.start, line)
                mirrored = torch.from_numpy(square).T.contiguous().numpy()
                if columns is rows:  # On the diagonal, the upper triangle stays.
                    np.copyto(mirrored, square, where=~np.tri(len(square), dtype=bool))
                for number, line in enumerate(mirrored, columns.start):
                    self._write(number, rows.start, line)

    def _read(self, row: int, column: int, line: Any) -> None:
        self._seek(row, column)
        self._file.readinto(line)  # type: ignore[attr-defined]

    def _write(self, row: int, column: int, line: Any) -> None:
        self._seek(row, column)
        self._file.write(line)

    def _seek(self, row: int, column: int) -> None:
        self._file.seek(self._start + (row * self._size + column) * self._dtype.itemsize)
