"""Allocating large results quickly, and refusing those that cannot fit."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.memory import pages
from o2grad.memory.shelf import clear_shelves_for
from o2grad.memory.sizes import format_bytes

# Smaller blocks come from the heap, where they are cheap and always fit.
_SMALL = 30 * 2**20
READ_LESS = (
    "Take h = model.hessian() and read less of it: h @ v, h.diagonal() and h.trace() form no "
    "matrix. For a layer or parameter with few enough entries, take h.block(name). If the disk has "
    "room for the matrix, get_hessian(as_file=path) writes it there."
)
# For each version of cgroups: its folder, the files of a group's limit and usage, and the line
# of memory.stat that counts what the kernel can reclaim.
_CGROUPS = [
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
]
_OWN_CGROUPS = Path("/proc/self/cgroup")


def free_bytes(device: torch.device) -> float:
    """What can still be allocated on `device`; infinite where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return math.inf
    limits = (_cgroup_free(own, *names) for root, *names in _CGROUPS for own in _cgroups(root))
    return min(_system_free(), *limits)


def fits(count: int, device: torch.device) -> bool:
    """Whether `count` bytes fit on `device`. Kept tapes are dropped if that makes them fit."""
    if count <= _SMALL or (missing := count - free_bytes(device)) <= 0:
        return True
    return clear_shelves_for(missing)


def require(count: int, device: torch.device, what: str, remedy: str = READ_LESS) -> None:
    """Raise unless `count` bytes fit on `device`. The error names `what` they are for."""
    if not fits(count, device):
        reason = f"only {format_bytes(free_bytes(device))} is free on {device}"
        raise _too_large(what, count, reason, remedy)


def allocate(
    rows: int, columns: int, dtype: torch.dtype, device: torch.device, pool: pages.PagePool
) -> tuple[Tensor, bool]:
    """A matrix for a result, and whether it is known to be zero. It raises if there is no room."""
    count = rows * columns * dtype.itemsize
    what = f"A dense {rows:,} × {columns:,} result"
    mapped = device.type == "cpu" and count > _SMALL and pages.SUPPORTED
    if mapped and (matrix := pool.reuse(count)) is not None:
        return matrix.view(dtype).view(rows, columns), False
    require(count, device, what)
    try:
        if mapped:
            return pool.fresh(count).view(dtype).view(rows, columns), True
        return torch.empty(rows, columns, dtype=dtype, device=device), False
    except (OSError, RuntimeError) as error:
        raise _too_large(what, count, f"{device} refused to allocate it") from error


def _too_large(what: str, count: int, reason: str, remedy: str = READ_LESS) -> O2Error:
    return O2Error(f"{what} needs {format_bytes(count)}, but {reason}. {remedy}")


def _field(path: Path, name: str) -> int:
    fields = dict(line.split()[:2] for line in path.read_text().splitlines())
    return int(fields[name])


def _system_free() -> float:
    try:
        return 1024 * _field(Path("/proc/meminfo"), "MemAvailable:")
    except (OSError, KeyError, ValueError):
        try:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        except (AttributeError, OSError, ValueError):
            return math.inf


def _cgroups(root: str) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, where a job's limit may be set."""
    controller = "memory" if root.endswith("/memory") else ""  # Version 2 names none.
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                return [root / folder for folder in (own, *own.parents)]
    return [Path(root)]


def _cgroup_free(folder: Path, limit: str, usage: str, reclaimable: str) -> float:
    try:
        unused = int((folder / limit).read_text()) - int((folder / usage).read_text())
        return unused + _field(folder / "memory.stat", reclaimable)
    except (OSError, KeyError, ValueError):
        return math.inf
