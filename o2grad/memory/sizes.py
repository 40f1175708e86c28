"""Reading and writing a number of bytes as users do."""

import math
import numbers
import re
from fractions import Fraction

from o2grad.errors import O2Error

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b?)\s*", re.IGNORECASE | re.ASCII)


def parse_bytes(value: int | str, name: str) -> int:
    """The bytes in a number, or in text such as ``"2GB"``. `name` is the user's argument.

    >>> parse_bytes("1.5 kB", "budget"), parse_bytes("2MiB", "budget")
    (1500, 2097152)
    """
    count = 0
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            count = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        count = int(value)
    if count < 1:
        raise O2Error(
            f"{name} must be a positive number of bytes, or text such as '2GB' or '256 MiB', "
            f"not {value!r}."
        )
    return count


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
