"""Ctrl-C stops the loops over tiles, which can run for seconds without a sweep."""

import signal

import numpy as np
import pytest
import torch
from torch import nn

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.assemble import assemble
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.file_sink import FileMatrix
from o2grad.blocks.sinks import Matrix
from o2grad.state import interrupts
from tests.helpers.tapes import plan_of
from tests.helpers.zoo import bumpy

WEIGHT = ParameterSlice(0, 0, (1, 4, 30, 1), (120, 30, 1, 1))


class Interrupted(Matrix):
    """A matrix of NaN that gets a Ctrl-C as soon as a tile of it is asked for."""

    def __init__(self):
        super().__init__(torch.full((120, 120), torch.nan), {0: 0}, {0: 0}, is_zero=True)

    def view(self, row, column):
        signal.raise_signal(signal.SIGINT)
        return super().view(row, column)


@pytest.mark.parametrize("samples", [3, 30], ids=["both triangles", "mirrored"])
def test_within_the_block_of_a_single_chunk(samples, tune):
    tune(tile_entries=40, output_seeds=True, mix_first=False)
    net, sink = nn.Linear(30, 4, bias=False), Interrupted()
    plan = plan_of(bumpy(net(torch.randn(samples, 30)), None), net)
    (block_row,) = plan.block_rows
    assert block_row.seeds <= block_row.sweep.chunk()
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        assemble(plan, sink, 1, None, is_first_tape=True)
    assert sink.matrix.isnan().double().mean() > 0.9


def test_while_deferred_blocks_are_added(tune):
    tune(tile_entries=40)
    deferred = DeferredBlocks(sink := Interrupted())
    sink.matrix.zero_()
    deferred.room = 10**6
    assert deferred.defer(WEIGHT, torch.ones(4, 4, 3), torch.ones(3, 30))
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        deferred.flush()
    assert 0 < sink.matrix.mean() < 0.3


def test_while_a_file_is_mirrored(tmp_path):
    with open(tmp_path / "h.npy", "w+b") as file:
        sink = FileMatrix(file, 120, torch.float64, {0: 0}, lambda row, column: True)
        sink.add(WEIGHT, WEIGHT, torch.ones(120, 120).triu(), untouched=True)
        with pytest.raises(KeyboardInterrupt), interrupts.deferred():
            signal.raise_signal(signal.SIGINT)
            sink.finish()
    assert np.load(tmp_path / "h.npy").sum() == 120 * 121 / 2
