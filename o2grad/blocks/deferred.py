"""Gathering small batches' terms of a weight's own block, to pass over that block less often."""

import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.sinks import Sink
from o2grad.linalg.tiles import regions
from o2grad.linalg.twin import twin_squares
from o2grad.memory.limits import budgeted_limit
from o2grad.state import interrupts
from o2grad.tuning import tuning


class DeferredBlocks:
    """Keeps the operands of `twin_squares` from several batches, and adds them to a sink at once.

    A batch's term is a curvature ``[channel, channel, sample]`` with patches ``[sample, fan-in]``.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._waiting: dict[ParameterSlice, list[tuple[Tensor, Tensor]]] = {}
        self._bytes = 0
        self.room = 0.0
        """How many bytes may be kept at one time."""

    def defer(self, weight: ParameterSlice, curvature: Tensor, patches: Tensor) -> bool:
        """Keep a term if it covers all channels and gains by waiting. Return whether it does."""
        count = curvature.nbytes + patches.nbytes
        plain = weight.shape[3] == 1 and len(curvature) == weight.shape[1]
        if not plain or len(patches) >= tuning.deferred_samples or 4 * count > self.room:
            return False
        if self._bytes + count > self.room:
            self.flush()
        self._waiting.setdefault(weight, []).append((curvature, patches))
        self._bytes += count
        return True

    def flush(self) -> None:
        """Add all kept terms to the sink."""
        waiting, self._waiting, self._bytes = self._waiting, {}, 0
        for weight, shares in waiting.items():
            curvatures, patches = zip(*shares, strict=True)
            self._add(weight, torch.cat(curvatures, 2), torch.cat(patches))

    def _add(self, weight: ParameterSlice, curvature: Tensor, patches: Tensor) -> None:
        """Compute the block's upper triangle of channels, tile by tile, and mirror it."""
        _, channels, fan_in, _ = weight.shape
        left = patches.T.contiguous()
        limit = min(budgeted_limit(tuning.tile_entries) // (max(patches.shape) * channels), fan_in)
        for own, cut in regions((channels, fan_in), limit):
            interrupts.deliver()
            later, beyond = slice(own.start, channels), slice(own.stop, channels)
            values = twin_squares(curvature[own, later], left[cut], patches)
            values = values[None, :, :, None, None, :, :, None]  # The axes of two slices.
            rows = weight.cut(2, cut)
            self._sink.add(rows.cut(1, own), weight.cut(1, later), values, untouched=False)
            if beyond.start < channels:
                # The square of two channels is symmetric, so its mirror image only swaps them.
                swapped = values[:, :, :, :, :, 1:].transpose(1, 5)
                self._sink.add(rows.cut(1, beyond), weight.cut(1, own), swapped, untouched=False)
