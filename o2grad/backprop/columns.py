"""The column blocks of a job: its targets' weights and biases, with small neighbours joined."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.responses import Response
from o2grad.backprop.sinks import Sink
from o2grad.backprop.sites import Site, Window
from o2grad.linalg.contract import Samples, total


class Operand(NamedTuple):
    site: Site
    window: Window

    def rows(self, response: Response, samples: Samples, channels: slice) -> Tensor:
        """The change of its gradient, as ``[sample, group, seed, channel, column]``."""
        output, input = response
        if self.window is not self.site.weight:
            return total(output, samples, channels).unsqueeze(-1)
        rows = self.site.layer.weight_rows(output, input, samples, channels)
        assert rows is not None
        return rows


class Columns:
    """One operand, or several that lie side by side in the result and act as one channel.

    Joining them saves a product and four writes for each, which is most of a small net's time.
    """

    def __init__(self, operands: list[Operand]) -> None:
        self.operands = operands
        self.sites = list(dict.fromkeys(operand.site for operand in operands))
        self.window = window = operands[0].window
        if len(operands) > 1:
            size = sum(operand.window.size for operand in operands)
            self.window = Window(window.parameter, 0, (1, 1, size, 1), (1, 1, 1, 1))
        self.groups, self.channels = self.window.shape[:2]

    def rows(
        self, responses: Mapping[Site, Response], layouts: Mapping[Site, Samples], channels: slice
    ) -> Tensor:
        if len(self.operands) == 1:
            (operand,) = self.operands
            return operand.rows(responses[operand.site], layouts[operand.site], channels)
        parts = [o.rows(responses[o.site], layouts[o.site], slice(None)) for o in self.operands]
        return torch.cat([part.transpose(1, 2).flatten(2) for part in parts], 2)[:, None, :, None]


def join(
    operands: list[Operand], sink: Sink, may_join: Callable[[Operand], bool], limit: int
) -> list[Columns]:
    """Group the operands into runs of at most `limit` parameters."""
    runs: list[list[Operand]] = []
    size = math.inf
    for operand in sorted(operands, key=lambda operand: operand.window.parameter):
        window = operand.window
        if not (window.is_row_major and may_join(operand)):
            runs.append([operand])
            size = math.inf
        elif size + window.size <= limit and sink.follows(runs[-1][-1].window, window):
            runs[-1].append(operand)
            size += window.size
        else:
            runs.append([operand])
            size = window.size
    return [Columns(run) for run in runs]
