"""What all plots share: their `Axes`, and labels that show as they are written."""

from typing import TYPE_CHECKING

from o2grad.errors import O2Error

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: "Axes | None", height: float | None = None) -> "Axes":
    """`ax`, or a new figure's, of `height` inches. Only this imports the optional matplotlib."""
    try:
        from matplotlib import pyplot
        from matplotlib.axes import Axes
    except ImportError as error:
        raise O2Error(
            "o2grad.plot needs matplotlib. Run `pip install matplotlib`, or install o2grad with "
            "its `plot` extra."
        ) from error
    if ax is None:
        width, usual = pyplot.rcParams["figure.figsize"]
        return pyplot.subplots(figsize=(width, height or usual), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise O2Error(
            f"ax must be a matplotlib Axes, not a {type(ax).__name__}. Pass one, or None."
        )
    return ax


def literal(text: str) -> str:
    """`text` as a label in which no dollar sign starts a formula."""
    return text.replace("$", r"\$")
