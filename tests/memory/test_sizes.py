import numpy as np
import pytest

from o2grad import O2Error
from o2grad.memory.sizes import parse_bytes

SIZES = {
    1: 1,
    2e9: 2 * 10**9,
    np.int64(7): 7,
    "512": 512,
    "512 B": 512,
    "2GB": 2 * 10**9,
    " 256 MiB ": 2**28,
    "4.1mb": 4_100_000,
    ".5KiB": 512,
    "1TB": 10**12,
}


@pytest.mark.parametrize("value", SIZES)
def test_sizes(value):
    count = parse_bytes(value, "budget")
    assert (count, type(count)) == (SIZES[value], int)


@pytest.mark.parametrize(
    "value", [0, -1, 0.5, True, None, np.nan, np.inf, "", "GB", "0MB", "-2GB", "2G", "1,5GB", [1]]
)
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(O2Error, match="memory_budget must be a positive number of bytes"):
        parse_bytes(value, "memory_budget")
