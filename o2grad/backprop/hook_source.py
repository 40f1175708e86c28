"""Telling from its source that a gradient hook only looks, so that a read need not call it."""

import ast
import builtins
import inspect
from functools import lru_cache, partial
from types import CodeType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda

# The built-in functions and methods that store or show a value, and return `None`.
_STORING = frozenset({"append", "appendleft", "extend", "insert", "update", "__setitem__"})
_STORING |= {"print", "setattr"}
# How many calls deep a hook's own code is followed.
_DEPTH = 3


def only_looks(hook: Any, depth: int = _DEPTH) -> bool:
    """Whether `hook` visibly returns `None` or its gradient, and changes nothing in place."""
    while isinstance(hook, partial):
        hook = hook.func
    if inspect.isbuiltin(hook) or inspect.ismethodwrapper(hook):
        return hook.__name__ in _STORING
    if not (inspect.ismethod(hook) or inspect.isfunction(hook)):
        hook = getattr(hook, "__call__", None)  # noqa: B004
    function = getattr(hook, "__func__", hook)
    if not (depth and inspect.isfunction(function)):
        return False
    definitions = _definitions(function.__code__)
    return bool(definitions) and all(_HookReader(hook, d, depth).only_looks() for d in definitions)


class _HookReader:
    """Reads one `definition` of a function or a bound method."""

    def __init__(self, hook: Any, definition: Definition, depth: int) -> None:
        self._definition, self._depth = definition, depth
        self._nodes = list(ast.walk(definition))
        function = getattr(hook, "__func__", hook)
        code = function.__code__
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._known: dict[str, Any] = {}
        """The values of the names that do not depend on the call."""
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._known[name] = _contents(cell)
        self._globals = function.__globals__
        arguments = list(code.co_varnames[: code.co_argcount])
        if inspect.ismethod(hook) and arguments:
            self._known[arguments.pop(0)] = hook.__self__
        if depth == _DEPTH:  # As in ``lambda g, name=name: ...``
            for default in reversed(function.__defaults__ or ()):
                if len(arguments) < 2 or default is None:
                    break
                self._known[arguments.pop()] = default
        stored = {n.id for n in self._nodes if isinstance(n, ast.Name) and _is_stored(n)}
        # With several arguments, returning one of them may swap the gradients.
        self._gradient = set(arguments) - stored if len(arguments) == 1 else set()

    def only_looks(self) -> bool:
        if isinstance(self._definition, ast.Lambda):
            results: list[ast.expr | None] = [self._definition.body]
        else:
            results = [node.value for node in self._nodes if isinstance(node, ast.Return)]
        return all(map(self._is_harmless, results)) and not any(map(self._writes, self._nodes))

    def _is_harmless(self, result: ast.expr | None) -> bool:
        match result:
            case None | ast.Constant(value=None):
                return True
            case ast.Name(id=name):
                return name in self._gradient and self._depth == _DEPTH
            case ast.IfExp(body=first, orelse=second):
                return self._is_harmless(first) and self._is_harmless(second)
            case ast.BoolOp(values=values):
                return all(map(self._is_harmless, values))
            case ast.Call(func=ast.Attribute(attr="append")):
                return True
            case ast.Call(func=function):
                return only_looks(self._value(function), self._depth - 1)
        return False

    def _writes(self, node: ast.AST) -> bool:
        """Whether this part of the hook may change a gradient in place, or a ``.grad``."""
        match node:
            case ast.Attribute(attr=name) | ast.Call(func=ast.Name(id=name)) if _is_in_place(name):
                return True
            case ast.Attribute(attr="backward") | ast.keyword(arg="out" | "inplace"):
                return True
            case ast.AugAssign(target=target):
                return self._is_local(target) or self._is_grad(target)
            case ast.Attribute() | ast.Subscript() if _is_stored(node):
                return self._is_local(node) or self._is_grad(node)
            case ast.Call(func=function):
                # A helper beside the hook may do it. Libraries leave their arguments alone.
                helper = self._value(function)
                is_python = inspect.isfunction(helper) or inspect.ismethod(helper)
                if is_python and self._depth > 1 and helper.__globals__ is self._globals:
                    definitions = _definitions(helper.__code__)
                    readers = [_HookReader(helper, d, self._depth - 1) for d in definitions]
                    return any(any(map(each._writes, each._nodes)) for each in readers)
        return False

    def _is_local(self, target: ast.expr) -> bool:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        return isinstance(target, ast.Name) and target.id in self._locals - self._known.keys()

    def _is_grad(self, target: ast.expr) -> bool:
        """Whether it is the ``.grad`` of anything but the hook's own object."""
        if not (isinstance(target, ast.Attribute) and target.attr == "grad"):
            return False
        owner = self._value(target.value)
        return owner is None or hasattr(owner, "requires_grad")

    def _value(self, expression: ast.expr) -> Any:
        """What a dotted name stands for, or `None`."""
        match expression:
            case ast.Name(id=name) if name in self._known:
                return self._known[name]
            case ast.Name(id=name) if name not in self._locals:
                return self._globals.get(name, getattr(builtins, name, None))
            case ast.Attribute(value=owner, attr=name):
                return getattr(self._value(owner), name, None)
        return None


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _is_stored(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return isinstance(node.ctx, ast.Store)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _definitions(code: CodeType) -> list[Definition]:
    """The definitions that `code` may come from: several lambdas can start on one line."""
    try:
        found = _definitions_in("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return []
    arguments = code.co_varnames[: code.co_argcount]
    return [
        definition
        for definition in found.get((code.co_name, code.co_firstlineno), ())
        if tuple(a.arg for a in (*definition.args.posonlyargs, *definition.args.args)) == arguments
    ]


@lru_cache(maxsize=8)
def _definitions_in(source: str) -> dict[tuple[str, int], list[Definition]]:
    """The functions of a file, by their names and first lines."""
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found.setdefault((node.name, first), []).append(node)
    return found
