"""Which calls give up a GPU's fused kernel. The `meta` device stands for the GPU."""

import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from o2grad import internals
from o2grad.state.kernels import readable_kernels

pytestmark = pytest.mark.cpu


@pytest.fixture
def fused(monkeypatch):
    """For each call of attention or of an RNN's kernel, whether it was free to be fused."""
    seen = []

    def spy(owner, name, is_free):
        kernel = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.append(is_free()) or kernel(*a, **k))

    spy(F, "scaled_dot_product_attention", torch.backends.cuda.mem_efficient_sdp_enabled)
    for place in internals.recurrent_kernels():
        spy(*place, lambda: torch.backends.cudnn.enabled)
    return seen


def tokens(**options):
    return torch.empty(5, 2, 4, **{"device": "meta", "requires_grad": True} | options)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def test_only_dropout_that_a_read_would_need_gives_up_fused_attention(fused):
    layer, x = nn.MultiheadAttention(4, 2, 0.5, device="meta"), tokens()
    before = F.scaled_dot_product_attention
    with readable_kernels():
        attend(x), layer(x, x, x, need_weights=False)
        assert fused == [False, False]
        F.scaled_dot_product_attention(x, x, x), layer.eval()(x, x, x, need_weights=False)
        attend(x.detach()), attend(x.half()), attend(tokens(device="cpu"))
        torch.no_grad()(attend)(x)
        (thread := threading.Thread(target=attend, args=[x])).start()
        thread.join()
    attend(x)
    assert fused[2:] == [True] * 8 and F.scaled_dot_product_attention is before


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
def test_cudnn_is_off_only_while_an_rnn_runs(kind, fused):
    layer = kind(4, 4, device="meta")
    with readable_kernels():
        layer(tokens())
        assert torch.backends.cudnn.enabled
    layer(tokens())
    assert fused == [False, True]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_checkpoint_recomputes_with_the_kernel_of_its_forward_pass(depth, fused):
    def run(x, depth):
        inner = partial(run, depth=depth - 1) if depth > 1 else attend
        return checkpoint(lambda x: inner(x).sin(), x, use_reentrant=False)

    with readable_kernels():
        output = run(tokens(), depth)
    output.sum().backward()
    assert fused == [False] * (1 + depth)

    fused.clear()
    output = run(tokens(), depth)
    output.sum().backward()
    assert fused == [True] * (1 + depth)
