"""Imports run one way, in the order that CONTRIBUTING.md gives, and no class name is used twice."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "o2grad").rglob("*.py")
}
REEXPORTS = ("o2grad", "o2grad.backprop.o2model", "o2grad.modules.o2loss")


def imports():
    """For each module, those of the package that it imports, inside functions too."""
    found = {}
    for module, tree in TREES.items():
        nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        pairs = [(f"{n.module}.{alias.name}", n.module) for n in nodes for alias in n.names]
        found[module] = {a if a in TREES else b for a, b in pairs} & set(TREES)
    return found


def test_no_cycles():
    assert len([*graphlib.TopologicalSorter(imports()).static_order()]) == len(TREES) > 100


def test_packages_import_only_later_ones():
    layout = (ROOT / "CONTRIBUTING.md").read_text().partition("## Layout")[2].partition("\n## ")[0]
    order = re.findall(r"^\| `(\w+)", layout, re.MULTILINE)
    edges = {
        (module, other)
        for module, others in imports().items()
        for other in others
        if module not in REEXPORTS
        and order.index(module.split(".")[1]) > order.index(other.split(".")[1])
    }
    assert edges == set()


def test_each_class_name_means_one_thing():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
