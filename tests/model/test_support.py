"""Every layer and loss of `torch.nn` is exact or refused, as the docs' table says."""

import pytest
import torch
from torch import nn

from tests.helpers import support
from tests.helpers.catalogue import CASES, CONTAINERS

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
NAMES = sorted({case.name for case in CASES})
# The last two overflow in the loss itself, or in its first derivative.
REFUSED_OR_INFINITE = ["CrossMapLRN2d", "BCELoss", "SoftMarginLoss"]


def test_the_catalogue_is_complete():
    classes = {n for n, c in vars(nn).items() if isinstance(c, type) and issubclass(c, nn.Module)}
    assert classes - {*CONTAINERS, "NLLLoss2d"} == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_matches_finite_differences_and_the_table(name):
    listed = [row for row in support.PAGE.read_text().splitlines() if f"| `{name}` " in row]
    assert support.rows(name) == listed


@pytest.mark.parametrize("name", sorted({*NAMES} - {*REFUSED_OR_INFINITE}))
def test_large_inputs_do_not_overflow_float32(name):
    case = next(case for case in CASES if case.name == name)
    torch.set_default_dtype(torch.float32)
    model = support.prepared(case, gain=100)
    assert model.hessian(model()).to_dense().isfinite().all()
