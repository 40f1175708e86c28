"""Some samples' gradients by all parameters, as factors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from o2grad.linalg.outer_sums import OuterSums, add_products


@dataclass(frozen=True)
class SampleRows:
    """Rows of `size` entries: the `parts` side by side, each by its first entry, plus `common`."""

    empty: Tensor
    """A matrix without columns, which gives the rows' number, dtype and device."""
    size: int
    parts: Mapping[int, OuterSums]
    common: Tensor | None = None
    """A vector that is added to every row, such as a share of a weight penalty's gradient."""

    @property
    def count(self) -> int:
        return len(self.empty)

    def some(self, span: slice) -> "SampleRows":
        """The rows in `span`, if each part has a single seed or a single sample."""
        parts = {
            start: part.of_samples(span)
            if len(part.left) > 1
            else replace(part, left=part.left[:, span])
            for start, part in self.parts.items()
        }
        return replace(self, empty=self.empty[span], parts=parts)

    def write(self, out: Tensor) -> None:
        """Write the rows into a matrix of zeros."""
        for start, part in self.parts.items():
            for span in part.tiles():
                out[:, start + span.start : start + span.stop] = part.entries(span)
        if self.common is not None:
            out += self.common

    def times(self, vectors: Tensor) -> Tensor:
        """The product with the columns of `vectors`."""
        result = vectors.new_zeros(self.count, vectors.shape[1])
        for start, part in self.parts.items():
            result += part.times(vectors[start : start + part.size])
        return result if self.common is None else result.add_(self.common @ vectors)

    def add_transposed_times(self, out: Tensor, weights: Tensor) -> None:
        """Add the combinations of the rows that the columns of `weights` give to those of `out`."""
        for start, part in self.parts.items():
            part.add_transposed_times(out[start : start + part.size], weights)
        if self.common is not None:
            out.addr_(self.common, weights.sum(0))

    def squares(self) -> Tensor:
        """The sum of each row's squared entries."""
        result = self.empty.new_zeros(self.count)
        for part in self.parts.values():
            result += part.sample_grams().diagonal(0, 1, 2).flatten()
        if self.common is not None:
            result += 2 * self.times(self.common[:, None])[:, 0] - self.common.square().sum()
        return result.clamp_(min=0)


def inner_products(first: SampleRows, second: SampleRows) -> Tensor:
    """The inner product of each row of `first` with each row of `second`."""
    result = first.empty.new_zeros(first.count, second.count)
    for start, part in first.parts.items():
        if start in second.parts:
            add_products(result, part, second.parts[start])
    if second.common is not None:
        result += first.times(second.common[:, None])
    if first.common is not None:
        result += replace(second, common=None).times(first.common[:, None]).T
    return result
