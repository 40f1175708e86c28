"""The loop over tapes that every read makes."""

import gc
import weakref

import pytest
import torch
from torch import nn

from o2grad import O2Model
from o2grad.curvature.dataset import loader
from o2grad.memory.budget import Budget
from tests.helpers import zoo

MSE = nn.MSELoss()
READS = {
    "to_dense": lambda h: h.to_dense(),
    "diagonal": lambda h: h.diagonal(),
    "gradient": lambda h: h.gradient,
    "product": lambda h: h @ torch.ones(h.shape[0]),
    "eigvalsh": lambda h: h.eigvalsh(),
    "output_block": lambda h: h.output_block("0"),
}


def over_three_batches(net, **options):
    batches = [(torch.randn(2, 3), torch.randn(2, 2)) for _ in range(3)]
    return O2Model(net, MSE, **options).hessian_over(batches)


@pytest.mark.parametrize("options", [{}, {"memory_budget": "9MB"}], ids=["", "with a budget"])
@pytest.mark.parametrize("name", READS)
def test_nothing_of_a_batch_is_alive_when_the_next_one_runs(name, options, monkeypatch):
    def build_tape(*arguments, build=loader.build_tape):
        tape = build(*arguments)
        # A derived tape is another object, but shares the last operation.
        made.extend(map(weakref.ref, (tape, tape.instructions[-1].operation)))
        return tape

    def before_a_batch(*_):
        assert not any(reference() is not None for reference in made)

    monkeypatch.setattr(Budget, "room_to_keep", lambda *_: 0)
    net, made = zoo.mlp(), []
    hessian = over_three_batches(net, **options)
    monkeypatch.setattr(loader, "build_tape", build_tape)
    net.register_forward_pre_hook(before_a_batch)
    net[1].register_forward_hook(lambda module, inputs, output: made.append(weakref.ref(output)))
    gc.disable()
    try:
        READS[name](hessian - 2 * hessian.gauss_newton())
    finally:
        gc.enable()
    assert len(made) >= 18


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_the_loop_puts_the_model_back_at_once(error):
    net = zoo.mlp()
    operator = over_three_batches(net).gauss_newton()._operator
    net[0].weight.data.fill_(5)
    with pytest.raises(error) as caught, operator.tapes() as tapes:
        for _ in tapes:
            assert not (net[0].weight == 5).any()
            raise error
    # The traceback keeps the generators alive, so no finaliser has cleaned up.
    assert caught.traceback and (net[0].weight == 5).all() and torch.is_grad_enabled()
