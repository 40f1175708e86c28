"""Ctrl-C, at any point of a read, stops it and leaves everything as it was."""

import inspect
import os
import random
import signal
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from o2grad import O2Model
from o2grad.state import interrupts
from tests.helpers.oracle import assert_exact, loop_hessian

POINTS = int(os.environ.get("INTERRUPT_POINTS", 8))


class Net(nn.Module):
    """It has buffers, randomness, a generic parameter, and a part that a read runs again."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.2), nn.Tanh())
        self.head, self.power = nn.Linear(2, 2), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False)).sigmoid() ** self.power


class Case:
    """The net has moved on since the backward, so a read has to swap values in and out."""

    def __init__(self, folder):
        self.net, self.file = Net(), folder / "hessian.npy"
        self.model = model = O2Model(self.net, nn.MSELoss())
        self.batches = [(torch.randn(6, 2), torch.randn(6, 2)) for _ in range(2)]
        self.x, self.y = x, y = self.batches[0]
        self.expected = loop_hessian(lambda: nn.MSELoss()(self.net(x), y), self.net)
        self.over = model.hessian_over(self.batches)
        model.criterion(model(x), y).backward()
        self.net.head.weight.register_hook(lambda gradient: gradient)
        torch.optim.SGD(model.parameters(), lr=1).step()
        self.net.body[2].eval()
        self.h = model.hessian()
        self.file.write_bytes(b"an earlier result")

    def state(self):
        tensors = [*self.net.parameters(), *self.net.buffers()]
        tensors += [parameter.grad for parameter in self.net.parameters()]
        return (
            [(t.tolist(), t.requires_grad, len(t._backward_hooks or ())) for t in tensors],
            [(m.training, len(m._forward_pre_hooks)) for m in self.model.modules()],
            len(nn.modules.module._global_forward_pre_hooks),
            (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
            (torch._C._is_torch_function_enabled(), torch._C._are_functorch_transforms_active()),
            torch._C._autograd._top_saved_tensors_default_hooks(True),
            (torch.get_rng_state().numpy().tobytes(), random.getstate()),
            (signal.getsignal(signal.SIGINT), list(self.file.parent.iterdir())),
        )


def budgeted(case):
    model = O2Model(case.net, nn.MSELoss(), memory_budget="1GB")
    return model.get_hessian_from_input(case.x, case.y)


READS = {
    "dense": lambda case: case.model.get_hessian(),
    "kept": lambda case: case.h.to_dense() + case.h.diagonal(),
    "file": lambda case: case.model.get_hessian(as_file=case.file).clone(),
    "eigh": lambda case: case.h.eigh().diagonal(torch.exp),
    "top": lambda case: case.h.top(2)[0],
    "hessian_over": lambda case: case.model.hessian_over(case.batches).gradient,
    "over": lambda case: case.over.block("head"),
    "from_input": lambda case: case.model.get_hessian_from_input(case.x, case.y),
    "budgeted": budgeted,
}


@contextmanager
def ctrl_c_at(point):
    """Python looks for signals as a function starts, and after a call of a built-in one."""
    seen = []

    def count(frame, event, _):
        # A generator also has a call event when it is closed, and then runs no code.
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if starts or event == "c_return":
            seen.append(frame.f_back.f_code.co_name + " " + frame.f_code.co_name)
            if len(seen) == point:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        yield seen
    finally:
        sys.setprofile(None)


# An interrupt between open() and its `with` leaves the file for Python to close.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", READS)
def test_an_interrupted_read_leaves_no_trace(name, tmp_path):
    read, case = READS[name], Case(tmp_path)
    before = case.state()
    for _ in range(2):
        case.h = case.model.hessian()
        with ctrl_c_at(None) as seen:
            expected = read(case)
    points = range(1, len(seen) - 10)
    cleanups = [n for n in points if "__exit__" in seen[n - 1] or "restore" in seen[n - 1]]
    choose = random.Random(0).choices
    stopped = []
    for point in choose(points, k=POINTS) + choose(cleanups, k=POINTS):
        case.h, stored = case.model.hessian(), case.file.read_bytes()
        try:
            with ctrl_c_at(point) as reached:
                read(case)
            assert len(reached) < point, f"the interrupt was lost in {reached[-1]}"
        except KeyboardInterrupt as interrupt:
            # As in a notebook, the traceback stays, so no finaliser cleans up behind the read.
            stopped.append(interrupt)
        assert case.state() == before, reached[-1]
        assert case.file.read_bytes() == stored
        assert_exact(read(case), expected, 1e-13)
    assert len(stopped) > POINTS
    assert_exact(case.model.get_hessian(), case.expected)


def test_an_interrupt_waits_only_for_the_next_safe_point():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        reached.append("the safe point")
        interrupts.deliver()
        reached.append("the end")
    assert reached == ["the safe point"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_interrupt_stops_code_that_hangs():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        time.sleep(1.1)
        signal.raise_signal(signal.SIGINT)
        reached.append("the end")
    assert not reached


def test_a_long_read_stops_soon(tmp_path):
    case, passes = Case(tmp_path), []
    over = case.model.hessian_over(case.batches * 20)
    case.net.head.register_forward_hook(
        lambda *_: passes.append(signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        over.trace()
    assert len(passes) == 1


def test_the_programs_own_handler_gets_the_signal_once(tmp_path):
    case, calls = Case(tmp_path), []
    signal.signal(signal.SIGINT, lambda number, frame: calls.append(number))
    with ctrl_c_at(None) as seen:
        case.model.get_hessian()
    for point in (len(seen) // 2, 1 + next(n for n, s in enumerate(seen) if "restore" in s)):
        with ctrl_c_at(point):
            assert_exact(case.model.get_hessian(), case.expected)
    assert calls == [signal.SIGINT] * 2


def test_a_read_works_in_another_thread(tmp_path):
    case, found = Case(tmp_path), []
    thread = threading.Thread(target=lambda: found.append(case.h.to_dense()))
    thread.start()
    thread.join()
    assert_exact(found[0], case.expected)
