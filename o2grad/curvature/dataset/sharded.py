"""A dense Hessian of which each rank holds only some rows."""

import torch
from torch import Tensor

from o2grad.blocks import sinks
from o2grad.curvature.operator import Operator
from o2grad.errors import O2Error
from o2grad.memory import allocation
from o2grad.timing import progress


def by_rows(operator: Operator) -> Tensor:
    """The matrix as a `DTensor`. All data add to every row, so each rank's rows take a pass."""
    layout, ranks = operator.layout, operator.ranks
    if ranks.group is None:
        raise O2Error(
            "sharded=True needs a Hessian that the ranks share. Take it from "
            "model.hessian_over(batches, group=torch.distributed.group.WORLD)."
        )
    # Imported late, because they take about a second.
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    size, height = layout.size, -(-layout.size // ranks.size)
    count = height * size * layout.dtype.itemsize
    with ranks.together():
        allocation.require(2 * count, layout.device, "Twice a rank's rows", "Use more ranks.")
        operator = operator.reserving(count, "Another rank's rows", "Use more ranks.")
    for owner in progress.track(range(ranks.size)):
        start = min(owner * height, size)
        band = operator.zeros(min(height, size - start), size)
        operator.fill(sinks.Band(band, start, layout.offsets))
        if owner == ranks.rank:
            own = band
        del band
    mesh = DeviceMesh.from_group(ranks.group, layout.device.type)
    return DTensor.from_local(own, mesh, [Shard(0)], shape=torch.Size([size] * 2), stride=(size, 1))
