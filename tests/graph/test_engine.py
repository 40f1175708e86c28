"""The small backward engine, against closed forms."""

import torch
import torch.nn.functional as F

from o2grad.graph.engine import backpropagate
from o2grad.graph.walk import edge_of


def test_it_stops_at_each_end_and_fires_no_hook():
    x, w = torch.randn(3, requires_grad=True), torch.randn((), requires_grad=True)
    first = x.sin()
    second = first.exp()
    (product := first * second * w).register_hook(lambda gradient: 0 * gradient)
    seed, ends = torch.randn(3), [edge_of(first), edge_of(second)]
    found = backpropagate([(edge_of(product), seed)], ends)
    expected = [seed * second * w, seed * first * w, seed @ (first * second)]
    torch.testing.assert_close(found, dict(zip([*ends, edge_of(w)], expected, strict=True)))


def test_sparse_and_dense_gradients_add_up():
    table, rows = torch.randn(3, 2, requires_grad=True), torch.tensor([2, 2])
    looked_up = F.embedding(rows, table, sparse=True).sum()

    def gradient(loss, **options):
        return backpropagate([(edge_of(loss), torch.ones(()))], [], **options)[edge_of(table)]

    assert gradient(looked_up, dense=False).is_sparse and not gradient(looked_up).is_sparse
    assert gradient(looked_up + table.sum(), dense=False).tolist() == [[1, 1], [1, 1], [3, 3]]
