"""A frame `V` and signs `S`, which give a matrix of low rank as ``V S Vᵀ``."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from o2grad.linalg.outer_sums import (
    OuterSums,
    add_gram,
    add_lower_products,
    gram_cost,
    mirrored,
    stacked_entries,
)
from o2grad.linalg.tiles import consecutive, length, spans
from o2grad.linalg.wide import wide_device
from o2grad.memory.limits import budgeted_limit
from o2grad.state import interrupts
from o2grad.timing import progress
from o2grad.tuning import tuning

Band = Mapping[int, OuterSums]
"""Some rows of ``Vᵀ``, as matrices side by side, each by its first entry. The rest is zero."""


class Frame:
    """The `size` × `rank` matrix `V`, whose columns are the rows of the `bands`.

    It has the methods of a `Basis`, but its columns are not orthonormal.
    """

    def __init__(self, size: int, bands: Sequence[Band]) -> None:
        self.size, self.bands = size, tuple(band for band in bands if band)
        self.columns = consecutive([next(iter(band.values())).count for band in self.bands])
        """The columns of `V` that each band holds."""
        self.rank = sum(map(length, self.columns))

    def project(self, vectors: Tensor) -> Tensor:
        """``Vᵀ vectors``"""
        result = vectors.new_zeros(self.rank, vectors.shape[1])
        for part, rows, columns in self._tracked():
            result[columns] += part.times(vectors[rows])
        return result

    def expand(self, coordinates: Tensor) -> Tensor:
        """``V coordinates``"""
        result = coordinates.new_zeros(self.size, coordinates.shape[1])
        self.add_expanded(result, coordinates)
        return result

    def add_expanded(self, out: Tensor, coordinates: Tensor, alpha: float = 1) -> None:
        """Add ``alpha V coordinates`` to `out`."""
        for part, rows, columns in self._tracked():
            part.add_transposed_times(out[rows], alpha * coordinates[columns])

    def to(self, dtype: torch.dtype, device: torch.device | None = None) -> "Frame":
        bands = [{at: part.to(dtype, device) for at, part in band.items()} for band in self.bands]
        return Frame(self.size, bands)

    def placed(self) -> Iterator[tuple[OuterSums, slice, slice]]:
        """Each part of a band, with the rows and the columns of `V` that it holds."""
        for band, columns in zip(self.bands, self.columns, strict=True):
            for start, part in band.items():
                yield part, slice(start, start + part.size), columns

    def tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """The rows of `V` that are not known to be zero, a few at a time."""
        stacks = list(self._stacks())
        for start, parts in progress.track(stacks, [parts[0].size for _, parts in stacks]):
            for span, entries in stacked_entries(parts):
                yield slice(start + span.start, start + span.stop), entries.T

    def gram(self, device: torch.device) -> Tensor:
        """``Vᵀ V`` in float64, since it has the squares of the singular values."""
        return mirrored(self.lower_gram(device))

    def lower_gram(self, device: torch.device) -> Tensor:
        """The lower triangle of `gram`. The upper one is undefined."""
        gram = torch.zeros(self.rank, self.rank, dtype=torch.float64, device=wide_device(device))
        stacks = [parts for _, parts in self._stacks()]
        # A narrow parameter, such as a bias, is not worth a pass over the Gram matrix of its own.
        columns = tuning.gram_least_terms
        if 2 * columns * self.rank <= budgeted_limit(tuning.tile_entries):
            _add_joined(gram, [parts for parts in stacks if parts[0].size < columns])
            stacks = [parts for parts in stacks if parts[0].size >= columns]
        costs = [gram_cost([part.shape for part in parts]) for parts in stacks]
        for parts in progress.track(stacks, costs):
            add_gram(gram, parts)
        return gram

    def lower_outer(self, device: torch.device, error: float = 0) -> Tensor:
        """The lower triangle of ``V Vᵀ`` in float64, from a few samples' rows at a time.

        Their products are taken in the dtype of `V`, if its rounding stays within `error`.
        """
        result = torch.zeros(self.size, self.size, dtype=torch.float64, device=wide_device(device))
        parts = [part for part, _, _ in self.placed()]
        dtype = next((part.left.dtype for part in parts), result.dtype)
        if dtype != result.dtype:
            trace = sum(part.square_norm().item() for part in parts)
            dtype = dtype if torch.finfo(dtype).eps * trace <= error else result.dtype
        limit = max(budgeted_limit(tuning.tile_entries) // self.size, tuning.gram_least_terms)
        for band in progress.track(self.bands, [*map(length, self.columns)]):
            samples, seeds = next(iter(band.values())).shape[:2]
            tiles = spans(0, samples, limit // seeds)
            room = result.new_zeros(length(tiles[0]) * seeds, self.size, dtype=dtype)
            for span in progress.track(tiles):
                interrupts.deliver()
                rows = room[: length(span) * seeds]
                for start, part in band.items():
                    entries = part.of_samples(span).entries(slice(0, part.size))
                    rows[:, start : start + part.size] = entries.to(rows.device)
                add_lower_products(result, rows.T)
        return result

    def triangle(self, device: torch.device) -> Tensor:
        """The factor `R` of ``V = Q R``. It is slower than `gram`, but squares nothing."""
        factor = torch.zeros(0, self.rank, dtype=torch.float64, device=device)
        for _, rows in self.tiles():
            factor = torch.linalg.qr(torch.cat([factor, rows.to(factor)]), mode="r").R
        return factor

    def _tracked(self) -> Iterable[tuple[OuterSums, slice, slice]]:
        placed = list(self.placed())
        return progress.track(placed, [part.count * part.size for part, _, _ in placed])

    def _stacks(self) -> Iterator[tuple[int, list[OuterSums]]]:
        """For each first entry, the part of every band there, with zeros where it has none."""
        known = {start: part for band in self.bands for start, part in band.items()}
        for start, like in known.items():
            yield (
                start,
                [
                    band.get(start) or _zeros(like, length(columns))
                    for band, columns in zip(self.bands, self.columns, strict=True)
                ],
            )


def _add_joined(gram: Tensor, stacks: list[list[OuterSums]]) -> None:
    """`add_gram` for each of some narrow `stacks`, with several side by side."""
    waiting: list[Tensor] = []
    for index, parts in enumerate(stacks, 1):
        waiting += [entries.to(gram.device).to(gram.dtype) for _, entries in stacked_entries(parts)]
        if index == len(stacks) or sum(e.shape[1] for e in waiting) >= tuning.gram_least_terms:
            add_lower_products(gram, torch.cat(waiting, 1))
            waiting = []


def _zeros(like: OuterSums, count: int) -> OuterSums:
    left = like.left.new_zeros(1, count, like.left.shape[2], 1)
    return OuterSums(left, like.right.new_zeros(1, 1, like.right.shape[2]), like.transposed)
