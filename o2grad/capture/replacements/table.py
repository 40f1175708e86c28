"""Which nodes a read replaces, and which it refuses.

A replacement is computed during the read, from the values that the node saved, so training keeps
its own kernels.
"""

from collections.abc import Iterable

from o2grad.capture import marks
from o2grad.capture.graph import Edge, kind
from o2grad.capture.recomputed import opened
from o2grad.capture.replacements import (
    distances,
    elementary,
    layers,
    losses,
    normalisation,
    spectral,
)
from o2grad.capture.replacements.replacement import Replacement, Replacer
from o2grad.capture.seal import COMPILED
from o2grad.checkpointing.pieces import PIECE
from o2grad.internals import Node

_REPLACERS: dict[str, Replacer] = {
    **distances.REPLACERS,
    **elementary.REPLACERS,
    **layers.REPLACERS,
    **losses.REPLACERS,
    **normalisation.REPLACERS,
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


def may_be_replaced(node: Node) -> bool:
    if kind(node) in _REPLACERS or spectral.is_division_by_singular_value(node):
        return True
    return marks.CUSTOM in node.metadata or PIECE in node.metadata


def redirections(node: Node, graph: Iterable[Node]) -> dict[Edge, Edge]:
    """The edges that lead around the node, through what replaces it. There may be none."""
    name, notes = kind(node), node.metadata
    if PIECE in notes:
        return opened(node)
    if marks.SCALED in notes:
        return {(node, 0): node.next_functions[0]}
    replacement: Replacement | None
    if call := notes.get(marks.CUSTOM):
        replacement = Replacement(call.restate, call.operands(), call.edges, call.output_number)
    elif name in _REPLACERS:
        replacement = _REPLACERS[name](node)
    else:
        replacement = spectral.replacement(node, graph)
    return replacement.redirections(node) if replacement else {}
