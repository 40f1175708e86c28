"""A release of PyTorch that renames a node or a saved value must not change a result silently."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import o2grad
from o2grad import O2Error, O2Model
from o2grad.graph.walk import kind
from o2grad.internals import nodes
from o2grad.operations.table import RULES
from o2grad.repairs.table import REFUSED, REPAIRS
from tests.helpers import zoo
from tests.helpers.oracle import assert_every_read_exact, paths, watched

NODE = re.compile(r"[A-Z]\w*Backward\d")


def test_each_of_the_operators_nodes_that_the_source_names_exists():
    texts = [
        node.value
        for path in Path(o2grad.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    names = {word for text in (*texts, *RULES, *REPAIRS, *REFUSED) for word in text.split()}
    names = set(filter(NODE.fullmatch, names))
    assert len(names) > 150
    assert names - set(dir(torch._C._functions)) == set()


def test_each_of_the_functions_nodes_in_the_tables_exists():
    weight = torch.randn(3, 2, requires_grad=True)
    for reduction in ("mean", "none"):  # Some of the classes are made on first use.
        options = nn.LinearCrossEntropyOptions()
        F.linear_cross_entropy(
            weight, weight, torch.arange(3), reduction=reduction, options=options
        )
    known = {each.__name__ for each in torch.autograd.function.BackwardCFunction.__subclasses__()}
    # The compiler makes its class for each graph, so the tests of compiled nets cover that one.
    names = {name for name in (*RULES, *REPAIRS, *REFUSED) if not NODE.fullmatch(name)}
    assert names - known <= {"CompiledFunctionBackward"}


@pytest.fixture
def rename(monkeypatch):
    """Makes `saved` miss the values of the nodes that match, as if PyTorch had renamed them."""

    def hide(pattern):
        def renamed(node, name):
            return nodes.saved(node, f"old_{name}" if re.match(pattern, kind(node)) else name)

        for name, module in list(sys.modules.items()):
            ours = name.startswith("o2grad") and module is not nodes
            if ours and getattr(module, "saved", None) is nodes.saved:
                monkeypatch.setattr(module, "saved", renamed)

    return hide


def test_a_rule_falls_back_on_the_generic_operation(rename):
    net = nn.Sequential(
        *(nn.Conv1d(2, 2, 2), nn.BatchNorm1d(2), nn.Softplus(), nn.AvgPool1d(2), nn.Flatten()),
        *(nn.Linear(4, 3), nn.Tanh(), nn.LayerNorm(3)),
    )
    rename(".*")
    model, expected = watched(net, F.cross_entropy, torch.randn(3, 2, 5), torch.arange(3))
    assert_every_read_exact(model, expected)
    assert set(paths(model).values()) == {"generic"}


@pytest.mark.parametrize("layer", [nn.Mish, lambda: nn.LayerNorm(4)], ids=["Mish", "LayerNorm"])
def test_a_repair_refuses_the_read_and_leaves_training_alone(layer, rename):
    net, x = zoo.mlp(layer(), nn.Tanh()), torch.randn(5, 3, requires_grad=True)

    def loss(module):
        u = module(x)
        for _ in range(2):
            (u,) = torch.autograd.grad(u.sin().sum(), x, create_graph=True)
        return u.sum()

    (expected,) = torch.autograd.grad(loss(net), net[0].weight)
    rename("Mish|NativeLayerNorm")
    model = O2Model(net)
    model.watch(loss(model)).backward()
    torch.testing.assert_close(net[0].weight.grad, expected)
    with pytest.raises(O2Error, match=r"has no \w+\._saved_.*Upgrade o2grad"):
        model.get_hessian()
