"""The rest of the package knows `recompute` only through its seam."""

import ast
from pathlib import Path

import o2grad

PACKAGE = Path(o2grad.__file__).parent


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_nothing_else_is_imported_from_outside():
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "checkpointing"]
    names = {name for path in outside for name in imported_names(path)}
    assert {
        name
        for name in names
        if name.startswith("o2grad.checkpointing") and name.split(".")[2:3] != ["seam"]
    } == {"o2grad.checkpointing.module.recompute"}
