"""Imports run one way, in the order that docs/method.md gives."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHARED = [["files", "internals"], ["errors"]]


def imports():
    """For each module, those of the package that it imports, inside functions too."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "o2grad").rglob("*.py")
    }
    found = {}
    for module, path in files.items():
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        pairs = [(f"{n.module}.{alias.name}", n.module) for n in nodes for alias in n.names]
        found[module] = {a if a in files else b for a, b in pairs} & set(files)
    return found


def test_no_cycles():
    assert len([*graphlib.TopologicalSorter(imports()).static_order()]) > 100


def test_packages_import_only_later_ones():
    order = re.search(r"`(plot.*linalg)`", (ROOT / "docs/method.md").read_text())[1].split(" → ")
    levels = [["_aliases"], *(level.split(", ") for level in order), *SHARED]
    rank = {name: number for number, level in enumerate(levels) for name in level}
    edges = {
        (module.split(".")[1], other.split(".")[1])
        for module, others in imports().items()
        for other in others
        if module != "o2grad"
    }
    assert {(a, b) for a, b in edges if a != b and rank[a] >= rank[b]} == set()
