"""Choosing the rule for a node. Rules only add speed: a node without one is just as exact."""

from contextlib import suppress

from o2grad.graph.walk import MODULE_HOOK, kind
from o2grad.operations import layer_rules, normalise, pointwise, pooling, recurrent, shapes
from o2grad.operations.generic import Generic
from o2grad.operations.node_view import Instruction, NodeView, Rule, Unsuited


def _module_hook(node: NodeView) -> list[Instruction]:
    """The identity that a module's backward hooks hang on."""
    return [
        Instruction(
            shapes.ChangeShape(node.shape_of(slot), node.shape_of(slot)), (source,), (slot,)
        )
        for source, slot in zip(node.inputs, node.outputs, strict=True)
        if slot is not None and source is not None
    ]


RULES: dict[str, Rule] = {
    **layer_rules.RULES,
    **normalise.RULES,
    **pointwise.RULES,
    **pooling.RULES,
    **recurrent.RULES,
    **shapes.RULES,
    MODULE_HOOK: _module_hook,
}


def translate(node: NodeView) -> list[Instruction]:
    if (rule := RULES.get(kind(node.grad_fn))) and node.uniform:
        with suppress(Unsuited):
            return rule(node)
    return node.just(Generic(node))
