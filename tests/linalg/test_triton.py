"""The Triton kernel: in the interpreter, or on a card, and compiled ahead of time."""

import os
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks.workloads import mlp
from o2grad.linalg import fused
from o2grad.memory import pages
from tests.helpers.oracle import assert_exact, watched

pytest.importorskip("triton")
from o2grad.linalg.triton_squares import write_squares


def reference(curvature, patches):
    curvature, patches = curvature.double(), patches.double()
    return torch.einsum("ikn,nj,nl->ijkl", curvature, patches, patches)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("seed", range(6))
def test_ragged_sizes_and_strided_outputs(seed, dtype, error, tune):
    tune(triton_tile_side=16)
    draw = random.Random(seed)
    channels, fan_in, count = draw.randint(1, 3), draw.randint(1, 40), draw.randint(1, 35)
    _, curvature, patches = fused.problem(
        channels, fan_in, count, torch.get_default_device(), dtype
    )
    order = draw.sample(range(4), 4)
    shape = [(channels, fan_in)[axis % 2] for axis in order]
    whole = torch.full([2 * size for size in shape], torch.nan, dtype=dtype)
    out = whole[::2, 1::2, ::2, : shape[3]].permute([order.index(axis) for axis in range(4)])
    for first in range(0, channels, 2):
        write_squares(out, curvature[first : first + 2], patches, first, False)
    assert_exact(out.double(), reference(curvature, patches), error)
    assert whole.isfinite().sum() == out.numel()
    write_squares(out, curvature, patches.T.contiguous().T, 0, True)
    assert_exact(out.double(), 2 * reference(curvature, patches), error)


def test_offsets_past_two_to_the_31():
    """Each stride fits in 32 bits, and the offsets do not. Untouched pages take no memory."""
    device = torch.get_default_device()
    _, curvature, patches = fused.problem(3, 3, 2, device, torch.float32)
    size = 2**31 + 256
    space = (
        pages.PagePool().fresh(4 * size).view(torch.float32)
        if patches.is_cpu
        else patches.new_empty(size)
    )
    out = space.as_strided((3, 3, 3, 3), (2**29, 2**29 + 64, 8, 1))
    write_squares(out, curvature, patches, 0, False)
    assert_exact(out.double(), reference(curvature, patches), 1e-5)


def test_reads_use_the_kernel(every_strategy, monkeypatch):
    calls = []

    def kernel(*arguments):
        calls.append(arguments[-1])
        write_squares(*arguments)

    monkeypatch.setattr(fused, "kernel_for", lambda like: kernel)
    net, x, y = mlp(5, 3, 2, activation=nn.Tanh), torch.randn(30, 5), torch.randn(30, 2)
    model, expected = watched(net, nn.MSELoss(), x, y)
    for _ in every_strategy():
        assert_exact((model.hessian() + 2 * model.hessian()).to_dense(), 3 * expected)
    assert set(calls) == {False, True}


def wrong(out, *arguments):
    write_squares(out, *arguments)
    out[-1, -1, 0, 0] = 0


def broken(*arguments):
    raise OSError("no compiler")


def test_the_trial_takes_only_a_kernel_that_is_right_and_faster(monkeypatch, tune):
    device, seconds = torch.get_default_device(), fused.seconds
    tune(triton_trial=(2, 5, 3))

    def passes(kernel, time):
        def pretend(timed, *operands):
            seconds(timed, *operands)
            return time if timed is kernel else 1

        monkeypatch.setattr(fused, "seconds", pretend)
        return fused.passes_trial(kernel, device, torch.float32)

    assert passes(write_squares, 0.5) and not passes(write_squares, 2)
    for kernel, message in ((wrong, "wrong result"), (broken, "no compiler")):
        with pytest.warns(UserWarning, match=message):
            assert not passes(kernel, 0.5)


COMPILE = """
import itertools, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from o2grad.linalg.triton_squares import SAMPLES, squares_kernel
from o2grad.tuning import tuning

for capability, (kind, add) in itertools.product((80, 90), (("*fp32", False), ("*fp64", True))):
    constants = {"ADD": add, "SIDE": tuning.triton_tile_side, "SAMPLES": SAMPLES}
    signature = dict.fromkeys(squares_kernel.arg_names, "i32")
    signature |= dict.fromkeys(constants, "constexpr")
    signature |= dict.fromkeys(("out", "curvature", "patches"), kind)
    source = ASTSource(squares_kernel, signature, constants)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
    print(capability, len(built["cubin"]) > 0, "tf32" in built["ptx"])
"""


def test_it_compiles_for_ampere_and_hopper_without_tf32(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", COMPILE], env=environment, text=True)
    assert printed.splitlines() == ["80 True False"] * 2 + ["90 True False"] * 2
