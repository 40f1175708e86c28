"""Warning of a custom `Function` whose backward may use a slope that its forward has stored.

Such a value has no graph, so it passes for a constant, and its curvature is lost. The graph cannot
tell it from a true constant, such as a mask or an argument. The source of `forward` can.
"""

import ast
import inspect
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from o2grad import internals
from o2grad.graph.walk import kind
from o2grad.internals import Node
from o2grad.state.containers import find

# The results of these do not change with the values of their operands, or change only in steps.
_FLAT = frozenset(
    [
        "shape",
        "size",
        "numel",
        "dim",
        "ndim",
        "len",
        "dtype",
        "device",
        "bool",
        "int",
        "long",
        "sign",
        "sgn",
        "round",
        "floor",
        "ceil",
        "trunc",
        "gt",
        "ge",
        "lt",
        "le",
        "eq",
        "ne",
        "any",
        "all",
        "argmax",
        "argmin",
        "argsort",
        "indices",
        "isfinite",
        "isnan",
        "one_hot",
        "bernoulli",
    ]
)
# These take only their dtype or shape from their arguments.
_CASTS = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_SAVED = "save_for_backward"

_warned = WeakIdKeyDictionary()
"""For a parameter, the `Function`s that reads by it have warned of."""


class HiddenCurvatureWarning(UserWarning):
    """A custom `Function` may make the Hessian wrong. `o2grad.check` tells."""


def warn_if_hiding(node: Node, parameter: Tensor) -> None:
    """Warn if the custom `Function` behind `node` is suspect, once for each `parameter`."""
    function = internals.function_class(node)
    if function in (warned := _warned.setdefault(parameter, set())):
        return
    stored = {index: [value] for index, value in enumerate(node.saved_tensors)}
    values: dict[int | str, list[Any]] = {
        name: list(find((Tensor, np.ndarray, float), value)) for name, value in vars(node).items()
    }
    bare = {key for key, found in (values | stored).items() if any(map(_may_be_slope, found))}
    if not bare:
        return
    try:
        bare &= _varying_stores(function, node.needs_input_grad, len(stored))
    except (OSError, TypeError, SyntaxError, IndexError):  # There is no source to read.
        bare &= stored.keys() | {key for key in values if any(find(Tensor, values[key]))}
    if bare:
        warned.add(function)
        warnings.warn(
            f"The Function {kind(node).removesuffix('Backward')} stores a value that its forward "
            "has computed from a varying input. That has no graph, so the Hessian lacks any "
            "curvature that comes through it. Run o2grad.check(model, x, y) to find out. To mend "
            "it, save the input and compute that value in backward.",
            HiddenCurvatureWarning,
            stacklevel=2,
        )


def _may_be_slope(value: Any) -> bool:
    """Whether a value has no graph, and is neither made of integers nor a mask."""
    if isinstance(value, Tensor):
        if value.requires_grad or not value.is_floating_point() or value.is_sparse:
            return False
    elif not (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        return isinstance(value, float)
    zeros, ones = value == 0, value == 1
    return not (zeros.any() and ones.any() and (zeros | ones).all())


def _varying_stores(function: Any, varies: Iterable[bool], count: int) -> set[int | str]:
    """The attributes of ``ctx``, and those of its `count` saved tensors, that come from inputs."""
    is_separate = "setup_context" in vars(function)
    source = inspect.getsource(function.setup_context if is_separate else function.forward)
    tree = ast.parse(textwrap.dedent(source)).body[0]
    assert isinstance(tree, ast.FunctionDef)
    context, *arguments = (each.arg for each in (*tree.args.posonlyargs, *tree.args.args))
    rest = [tree.args.vararg.arg] if tree.args.vararg else []
    chosen = [name for name, flag in zip(arguments, varies, strict=False) if flag]
    assignments = list(_assignments(tree))
    if is_separate:  # Its arguments are the tuple of inputs and the output.
        names = next((t for t, v in assignments if _names(v) == {arguments[0]} and len(t) > 1), [])
        chosen = [name for name, flag in zip(names, varies, strict=False) if flag]
        chosen += arguments[1:] if names else arguments
    varying: set[Any] = {*chosen, *rest}
    for _ in assignments:  # In a loop, a later line may feed an earlier one.
        varying.update(*(names for names, value in assignments if _names(value) & varying))
    found: set[int | str] = {n.partition(".")[2] for n in varying if n.startswith(f"{context}.")}
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == _SAVED:
            each = [bool(_names(argument) & varying) for argument in call.args]
            each = each if len(each) == count else [any(each)] * count
            found.update(index for index, flag in enumerate(each) if flag)
    return found


def _assignments(tree: ast.AST) -> Iterator[tuple[list[str], ast.AST]]:
    """The names that each statement binds or changes, with the expression that they get."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                left, right = getattr(target, "elts", []), getattr(node.value, "elts", [])
                pairs = zip(left, right, strict=True) if 0 < len(left) == len(right) else None
                for each, value in pairs or [(target, node.value)]:
                    yield _targets(each), value
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            yield _targets(node.target), node.value
        elif isinstance(node, ast.For):
            yield _targets(node.target), node.iter
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield [name for each in _changed(node.value) for name in _targets(each)], node.value


def _changed(call: ast.Call) -> list[ast.expr]:
    """What a call whose result is dropped writes to: a method its object, a kernel any operand."""
    if isinstance(method := call.func, ast.Attribute):
        if method.attr == _SAVED or method.attr.startswith("mark_"):
            return []
        if method.attr.endswith("_") or method.attr in ("append", "extend"):
            return [method.value]
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _targets(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Tuple | ast.List):
        return [name for each in node.elts for name in _targets(each)]
    if isinstance(node, ast.Subscript | ast.Starred):
        return _targets(node.value)
    return [ast.unparse(node)] if isinstance(node, ast.Name | ast.Attribute) else []


def _names(node: ast.AST) -> set[str]:
    """The names on whose values an expression depends smoothly."""
    called = node.func if isinstance(node, ast.Call) else node
    name = getattr(called, "attr", None) or (called is not node and getattr(called, "id", "")) or ""
    if isinstance(node, ast.Compare) or name.rstrip("_") in _FLAT:
        return set()
    if name.endswith("_like") or name.startswith("new_"):
        return set()
    if name in _CASTS and isinstance(called, ast.Attribute):
        return _names(called.value)
    own = {ast.unparse(node)} if isinstance(node, ast.Name | ast.Attribute) else set()
    return own.union(*map(_names, ast.iter_child_nodes(node)))
