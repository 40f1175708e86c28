"""Choosing the rule for a node. Rules only add speed: a node without one is just as exact."""

from contextlib import suppress

from o2grad.capture.graph import kind
from o2grad.capture.opaque import MODULE_HOOK
from o2grad.rules import layers, normalise, pointwise, pooling, recurrent, shapes
from o2grad.rules.generic import Generic
from o2grad.rules.step import Instruction, Rule, Step, Unsuited


def _module_hook(step: Step) -> list[Instruction]:
    """The identity that a module's backward hooks hang on."""
    return [
        Instruction(shapes.Reshape(step.shape_of(slot), step.shape_of(slot)), (source,), (slot,))
        for source, slot in zip(step.inputs, step.outputs, strict=True)
        if slot is not None and source is not None
    ]


RULES: dict[str, Rule] = {
    **layers.RULES,
    **normalise.RULES,
    **pointwise.RULES,
    **pooling.RULES,
    **recurrent.RULES,
    **shapes.RULES,
    MODULE_HOOK: _module_hook,
}


def translate(step: Step) -> list[Instruction]:
    if (rule := RULES.get(kind(step.node))) and step.uniform:
        with suppress(Unsuited):
            return rule(step)
    return step.just(Generic(step))
