"""The one walker over nested containers."""

from collections import UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest

from o2grad.state.containers import find, is_data, replace

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Frozen:
    first: object
    second: object


CONTAINERS = {
    "tuple": lambda a, b: (a, b),
    "named tuple": Pair,
    "list": lambda a, b: [a, b],
    "dict": lambda a, b: {"y": a, "x": b},
    "defaultdict": lambda a, b: defaultdict(list, y=a, x=b),
    "UserDict": lambda a, b: UserDict(y=a, x=b),
    "dataclass": Frozen,
    "registered with pytree": lambda a, b: deque([a, b]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_find_and_replace_agree_and_leave_the_original(name):
    build, untouched = CONTAINERS[name], [2]
    value = build("a", build(untouched, "b"))
    changed = replace(str, str.upper, value)
    assert type(changed) is type(value) and changed == build("A", build([2], "B"))
    assert find(str, value) == ["a", "b"]
    assert replace(bytes, bytes.upper, value) is value


def test_objects_are_entered_only_on_request():
    value = SimpleNamespace(inner=MappingProxyType({"key": "a"}), function=len)
    value.itself = value
    assert find(str, value) == []
    assert find(str, value, objects=is_data) == ["a"]
    assert find(str, value, objects=is_data, depth=1) == []


def test_a_container_may_hold_itself():
    value = [1]
    value.append(value)
    assert set(find(int, value)) == {1}
