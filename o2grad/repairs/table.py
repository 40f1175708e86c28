"""Which nodes a read replaces, and which it refuses.

A replacement is computed during the read, from the values that the node saved, so training keeps
its own kernels.
"""

from collections.abc import Iterable

from o2grad.checkpointing import seam
from o2grad.errors import O2Error
from o2grad.graph import marks
from o2grad.graph.walk import COMPILED, Edge, kind
from o2grad.internals import Node
from o2grad.repairs import distances, elementary, layers, losses, normalisation, spectral
from o2grad.repairs.repair import Repair, RepairRule

_REPAIRS: dict[str, RepairRule] = {
    **distances.REPAIRS,
    **elementary.REPAIRS,
    **layers.REPAIRS,
    **losses.REPAIRS,
    **normalisation.REPAIRS,
}

_CHUNKED = (
    "With `options`, linear_cross_entropy keeps nothing but its gradient. Pass options=None for "
    "the steps that you read."
)
_CHUNKED_KIND = (
    "GeneratedBackwardFor_torch_nn__linear_cross_entropy_batch_chunked{}_defaultBackward"
)
_THIRD_ORDER = (
    "The loss differentiates the network through this form of BatchNorm, whose third derivative "
    "is wrong. Run nn.BatchNorm inside an O2Model, or write it out with mean() and var()."
)
REENTRANT = "CheckpointFunctionBackward"
REFUSED = {
    REENTRANT: (
        "A reentrant checkpoint hides what it contains from any second derivative. Call "
        "torch.utils.checkpoint.checkpoint with use_reentrant=False."
    ),
    COMPILED: (
        "Code from torch.compile has no second derivative. Use get_hessian_from_input() or "
        "hessian_over(), which run it eagerly, or run the steps that you read under "
        "torch.compiler.set_stance('force_eager')."
    ),
    "CudnnRnnBackward0": (
        "An RNN ran in cuDNN, which has no second derivative. Run that module inside an O2Model, "
        "or under torch.backends.cudnn.flags(enabled=False)."
    ),
    **{f"{name}BatchNormBackwardBackward0": _THIRD_ORDER for name in ("", "Cudnn", "Miopen")},
    "AsStridedScatterBackward0": (
        "PyTorch's gradient of as_strided_scatter is wrong. Use slice_scatter or index_put."
    ),
    _CHUNKED_KIND.format(""): _CHUNKED,
    _CHUNKED_KIND.format("_no_reduction"): _CHUNKED,
}
_MAYBE_SCALED = (
    "The loss is multiplied by what may be a GradScaler's factor. Scale the watched loss itself, "
    "as in scaler.scale(model.watch(loss)).backward(), or write your own factor as a float."
)
_NOTED = {marks.CUSTOM, marks.SCALED}


def may_be_replaced(node: Node) -> bool:
    if kind(node) in _REPAIRS or spectral.is_division_by_singular_value(node):
        return True
    return not _NOTED.isdisjoint(node.metadata) or seam.is_segment(node)


def redirections(node: Node, graph: Iterable[Node]) -> dict[Edge, Edge]:
    """The edges that lead around the node, through what replaces it. There may be none."""
    name, notes = kind(node), node.metadata
    if seam.is_segment(node):
        return seam.opened(node)
    if marks.SCALED in notes:
        if not notes[marks.SCALED]:
            raise O2Error(_MAYBE_SCALED)
        return {(node, 0): node.next_functions[0]}
    repair: Repair | None
    if call := notes.get(marks.CUSTOM):
        repair = Repair(call.restate, call.operands(), call.edges, call.output_number)
    elif name in _REPAIRS:
        repair = _REPAIRS[name](node)
    else:
        repair = spectral.repair(node, graph)
    return repair.redirections(node) if repair else {}
