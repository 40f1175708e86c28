"""Which of the values that a custom `Function` stores vary with its inputs, by its source."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

# The results of these do not change with the values of their operands, or change only in steps.
_FLAT = frozenset(
    {
        *("shape", "size", "numel", "dim", "ndim", "len", "dtype", "device", "bool", "int", "long"),
        *("sign", "sgn", "round", "floor", "ceil", "trunc", "gt", "ge", "lt", "le", "eq", "ne"),
        *("any", "all", "argmax", "argmin", "argsort", "indices", "isfinite", "isnan", "one_hot"),
        *("bernoulli", "normal", "uniform", "rand_like", "randn_like", "zeros_like", "ones_like"),
        *("new", "new_zeros", "new_ones"),
    }
)
# These take only their dtype or shape from their arguments.
_CASTS = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_SAVED = "save_for_backward"


def is_flat(name: str) -> bool:
    """Whether the function or attribute of this name has a zero derivative by its operands."""
    return name.strip("_") in _FLAT


def varying_stores(function: Any, varies: Iterable[bool], count: int) -> set[int | str] | None:
    """The attributes of ``ctx``, and those of its `count` saved tensors, that come from inputs.

    `varies` says which arguments require grad. The result is `None` if the source does not tell.
    """
    is_separate = "setup_context" in vars(function)
    try:
        source = inspect.getsource(function.setup_context if is_separate else function.forward)
        tree = ast.parse(textwrap.dedent(source)).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef) or not tree.args.args:
        return None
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
        if not isinstance(call, ast.Call):
            continue
        if any(getattr(argument, "id", None) == context for argument in call.args):
            return None  # Another function may store anything.
        if getattr(call.func, "attr", "") == _SAVED:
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
    if isinstance(node, ast.Compare) or is_flat(name):
        return set()
    if name in ("new_tensor", "new_full", "full_like") and isinstance(node, ast.Call):
        return _names(node.args[-1]) if node.args else set()
    if name in _CASTS and isinstance(called, ast.Attribute):
        return _names(called.value)
    own = {ast.unparse(node)} if isinstance(node, ast.Name | ast.Attribute) else set()
    return own.union(*map(_names, ast.iter_child_nodes(node)))
