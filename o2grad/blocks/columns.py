"""The column blocks of a job: its targets' weights and biases, with small neighbours joined."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.blocks.responses import Response
from o2grad.blocks.sinks import Sink
from o2grad.blocks.sites import ParameterSlice, Site
from o2grad.linalg import lanes
from o2grad.linalg.contract import BatchLayout


class Operand(NamedTuple):
    site: Site
    window: ParameterSlice


class Columns:
    """One operand, or several that lie side by side in the result and act as one channel.

    Joining them saves a product and four writes for each, which counts in deep, narrow nets.
    """

    def __init__(self, operands: list[Operand]) -> None:
        self.operands = operands
        self.sites = list(dict.fromkeys(operand.site for operand in operands))
        self.window = window = operands[0].window
        if len(operands) > 1:
            size = sum(operand.window.size for operand in operands)
            self.window = ParameterSlice(window.parameter, 0, (1, 1, size, 1), (1, 1, 1, 1))
        self.groups, self.channels = self.window.shape[:2]

    def rows(
        self,
        responses: Mapping[Site, Response],
        layouts: Mapping[Site, BatchLayout],
        channels: slice,
    ) -> Tensor:
        if len(self.operands) == 1:
            ((site, window),) = self.operands
            return site.rows(window, *responses[site], layouts[site], channels)
        parts = [
            site.rows(window, *responses[site], layouts[site], slice(None))
            for site, window in self.operands
        ]
        if len(parts[0]) == 1 and lanes.holds(parts[0][0, 0]):
            joined = torch.cat([part[0].permute(0, 2, 3, 1).flatten(0, 2) for part in parts])
            return joined.T[None, None, :, None]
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
