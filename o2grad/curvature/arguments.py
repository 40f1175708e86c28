"""Checks on the vectors and numbers that users hand to a Hessian or a spectrum."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from o2grad.curvature.layout import Layout
from o2grad.errors import O2Error
from o2grad.linalg.eigen import all_finite


def check_shape(v: Any, size: int, call: str) -> None:
    """Raise unless `v` is a real vector or matrix with `size` rows. The error names the `call`."""
    if not isinstance(v, Tensor) or v.ndim not in (1, 2) or len(v) != size or v.is_complex():
        raise O2Error(
            f"{call} needs a real tensor of shape ({size},) or ({size}, k), not "
            f"{describe(v)}. h.flatten() makes one from a tensor per parameter."
        )


def as_columns(v: Any, size: int, call: str) -> Tensor:
    """A vector or a P × k matrix as a finite, detached matrix."""
    check_shape(v, size, call)
    v = v.detach().to_dense()
    if not all_finite(v):
        raise O2Error(f"{call} got a tensor with NaN or infinite entries. Pass finite ones.")
    return v.unsqueeze(1) if v.ndim == 1 else v


def as_rows(v: Any, size: int, call: str) -> Tensor:
    """A vector or a k × P matrix as a finite, detached matrix."""
    if not isinstance(v, Tensor) or v.ndim not in (1, 2) or v.shape[-1] != size or v.is_complex():
        raise O2Error(
            f"{call} needs a real tensor of shape ({size},) or (k, {size}), not "
            f"{describe(v)}. h.flatten() makes one from a tensor per parameter."
        )
    return as_columns(v.t(), size, call).T


def check_out(out: Any, layout: Layout) -> None:
    shape = (layout.size, layout.size)
    expected = (shape, layout.dtype, layout.device)
    fits = isinstance(out, Tensor) and (out.shape, out.dtype, out.device) == expected
    if not fits or out.requires_grad or out.is_sparse or (layout.size > 1 and 0 in out.stride()):
        raise O2Error(
            f"`out` must be a dense {layout.dtype} tensor of shape {shape} on {layout.device} "
            "that needs no gradient. Pass such a tensor, or leave `out` out."
        )


def fill_flat(
    result: Tensor, tensors: Mapping[str, Tensor | None] | Iterable[Tensor | None], layout: Layout
) -> Tensor:
    """Write a tensor per parameter into a flat vector of zeros."""
    entries = layout.entries
    if isinstance(tensors, Mapping):
        if missing := [entry.name for entry in entries if entry.name not in tensors]:
            raise O2Error(f"flatten() got nothing for {missing}. Add them, with None for zeros.")
        tensors = [tensors[entry.name] for entry in entries]
    given = list(tensors)
    if len(given) != len(entries):
        raise O2Error(
            f"flatten() got {len(given)} tensors for {len(entries)} parameters. Pass one for "
            "each, or a mapping such as dict(net.named_parameters())."
        )
    for (entry, span), tensor in zip(layout.spans.items(), given, strict=True):
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor) or tensor.shape != entry.shape:
            raise O2Error(
                f"flatten() needs a tensor of shape {tuple(entry.shape)} for {entry.name!r}, "
                f"not {describe(tensor)}. Check the order, or pass a mapping by name."
            )
        result[span] = tensor.detach().to_dense().reshape(-1)
    return result


def real(value: Any) -> float | None:
    """A real number, or a tensor of one entry, as a float; `None` for anything else."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None


def finite(value: Any, name: str, least: float = -math.inf) -> float:
    """The argument `name` as a finite float of at least `least`."""
    if (number := real(value)) is None or not math.isfinite(number) or number < least:
        bound = f" of at least {least}" if math.isfinite(least) else ""
        raise O2Error(f"{name} cannot be {value!r}. Pass a finite number{bound}.")
    return number


def positive(value: Any, name: str) -> float:
    """The argument `name` as a finite float above zero."""
    if (number := real(value)) is None or not 0 < number < math.inf:
        raise O2Error(f"{name} cannot be {value!r}. Pass a finite number above zero.")
    return number


def whole_number(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    """The argument `name` as an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise O2Error(f"{name} must be an integer, not {value!r}. Pass one of at least {least}.")
    if not least <= int(value) <= most:
        bounds = f"from {least} to {most:,}" if math.isfinite(most) else f"of at least {least}"
        raise O2Error(f"{name} cannot be {value}. Pass an integer {bounds}.")
    return int(value)


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise O2Error(f"Unknown {name}={value!r}. Use one of {', '.join(map(repr, choices))}.")
    return value


def describe(value: Any) -> str:
    """A wrong value for an error message that has just spoken of a tensor."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} one of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
