"""`help()` is enough to use the library: each public name says what it is, and what it takes."""

import functools
import inspect
import re

import pytest

import o2grad
from o2grad import dynamics, linalg, plot
from o2grad.checkpointing.module import RecomputedModule

PACKAGES = (o2grad, dynamics, linalg, plot)
# The library makes these, so their constructors are private.
RETURNED = (
    o2grad.Hessian,
    o2grad.Spectrum,
    o2grad.Kronecker,
    o2grad.SampleGradients,
    dynamics.GameJacobian,
    RecomputedModule,
)


def members(kind):
    """The public methods and properties that the library gives a class, as functions."""
    for owner in kind.__mro__:
        for name, member in vars(owner).items() if owner.__module__.startswith("o2grad") else ():
            if isinstance(member, property):
                member = member.fget
            elif isinstance(member, functools.cached_property):
                member = member.func
            member = getattr(member, "__func__", member)
            if inspect.isfunction(member) and not name.startswith("_"):
                yield f"{kind.__name__}.{name}", member


def public():
    exported = [getattr(package, name) for package in PACKAGES for name in package.__all__]
    for value in filter(callable, [*exported, *RETURNED]):
        yield f"{value.__module__}.{value.__name__}", value
        if inspect.isclass(value):
            yield from members(value)


def arguments(value):
    if value in RETURNED or value is o2grad.O2Error:
        return []
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]


def names(docstring, argument):
    """Whether the argument has an entry of its own, or appears as code."""
    code = " ".join(re.findall(r"``.+?``|`.+?`", docstring, re.DOTALL))
    entry = re.search(rf"^\s*(\w+, )*\**{argument}(, \w+)*:", docstring, re.MULTILINE)
    return bool(entry or re.search(rf"\b{argument}\b", code))


PUBLIC = dict(public())


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_each_argument(name):
    docstring = PUBLIC[name].__doc__
    assert docstring
    assert [a for a in arguments(PUBLIC[name]) if not names(docstring, a)] == []


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_each_package_has_a_docstring(package):
    assert package.__doc__


def test_the_top_package_introduces_each_name():
    assert [name for name in o2grad.__all__ if not re.search(rf"\b{name}\b", o2grad.__doc__)] == []
