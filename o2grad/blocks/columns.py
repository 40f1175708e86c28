"""The column blocks of a job: its targets' weights and biases, with small neighbours joined."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.blocks.responses import Response
from o2grad.blocks.sinks import Sink
from o2grad.blocks.sites import ParameterSlice, Site
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.seed_minor import is_seed_minor


class TargetSlice(NamedTuple):
    site: Site
    part: ParameterSlice


class Columns:
    """One operand, or several that lie side by side in the result and act as one channel.

    Joining them saves a product and four writes for each, which counts in deep, narrow nets.
    """

    def __init__(self, members: list[TargetSlice]) -> None:
        self.members = members
        self.sites = list(dict.fromkeys(member.site for member in members))
        self.part = part = members[0].part
        if len(members) > 1:
            size = sum(member.part.size for member in members)
            self.part = ParameterSlice(part.parameter, 0, (1, 1, size, 1), (1, 1, 1, 1))
        self.groups, self.channels = self.part.shape[:2]

    def cotangent(
        self,
        responses: Mapping[Site, Response],
        layouts: Mapping[Site, BatchLayout],
        channels: slice,
    ) -> Tensor:
        if len(self.members) == 1:
            ((site, part),) = self.members
            return site.cotangent(part, *responses[site], layouts[site], channels)
        cotangents = [
            site.cotangent(part, *responses[site], layouts[site], slice(None))
            for site, part in self.members
        ]
        if len(cotangents[0]) == 1 and is_seed_minor(cotangents[0][0, 0]):
            joined = torch.cat([each[0].permute(0, 2, 3, 1).flatten(0, 2) for each in cotangents])
            return joined.T[None, None, :, None]
        return torch.cat([each.transpose(1, 2).flatten(2) for each in cotangents], 2)[
            :, None, :, None
        ]


def join(
    members: list[TargetSlice], sink: Sink, may_join: Callable[[TargetSlice], bool], limit: int
) -> list[Columns]:
    """Group the operands into runs of at most `limit` parameters."""
    runs: list[list[TargetSlice]] = []
    size = math.inf
    for member in sorted(members, key=lambda member: member.part.parameter):
        part = member.part
        if not (part.is_row_major and may_join(member)):
            runs.append([member])
            size = math.inf
        elif size + part.size <= limit and sink.follows(runs[-1][-1].part, part):
            runs[-1].append(member)
            size += part.size
        else:
            runs.append([member])
            size = part.size
    return [Columns(run) for run in runs]
