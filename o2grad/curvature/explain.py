"""The table behind `Hessian.explain`."""

from o2grad.backprop.plan import Job, Plan
from o2grad.curvature.layout import Layout
from o2grad.linalg.memory import format_bytes


def describe(plans: list[Plan], layout: Layout) -> str:
    jobs = [job for plan in plans for job in plan.jobs]
    width = layout.dtype.itemsize
    table = [("layer", "parameters", "path", "seeds", "bytes")]
    for layer, owned in layout.by_layer().items():
        own = [j for j in jobs if any(w.parameter in owned.offsets for w in j.source.windows)]
        path = " + ".join(dict.fromkeys(map(_path, own))) or "unused"
        seeds = sum(job.seeds for job in own)
        band = format_bytes(owned.size * layout.size * width)
        table.append((layer or "(root)", f"{owned.size:,}", path, f"{seeds:,}", band))
    seeds = sum(job.seeds for job in jobs)
    table.append(
        ("total", f"{layout.size:,}", "", f"{seeds:,}", format_bytes(layout.size**2 * width))
    )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{size}}" for cell, side, size in zip(row, "<><>>", widths, strict=True)
        )
        for row in table
    )


def _path(job: Job) -> str:
    if job.source.generic:
        return "generic"
    if job.samples is None:
        return "fast, per parameter"
    return "fast, per sample" if job.samples.number > 1 else "fast, per output"
