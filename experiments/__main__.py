"""Run an experiment. It resumes where it stopped if its folder holds the same settings."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from o2grad import O2Error

_NOT_INSTALLED = 'error: {}. The experiments need it: run pip install ".[demo]" in the clone.'

try:
    from experiments import data
    from experiments.gan import gan
    from experiments.pruning import FIGURE_2A_STEPS, figure2a, pruning
    from experiments.runner import Run, Settings
    from experiments.training import ACTIVATIONS, MODELS
    from experiments.twins import twins
except ModuleNotFoundError as missing:
    sys.exit(_NOT_INSTALLED.format(missing))


class Experiment(NamedTuple):
    """A function of a `Run`, and of the data if it has any, with the defaults of its options."""

    function: Callable[..., None]
    defaults: dict[str, Any]


# The published configuration: 40 epochs of USPS.
_PAPER = {
    "data": "digits",
    "model": "mlp",
    "activation": "relu",
    "hidden": 20,
    "batch_size": 8,
    "lr": 1e-3,
    "steps": 36_480,
}
EXPERIMENTS = {
    "pruning": Experiment(pruning, _PAPER),
    "figure2a": Experiment(
        figure2a, _PAPER | {"activation": "sigmoid", "batch_size": 16, "steps": FIGURE_2A_STEPS}
    ),
    "twins": Experiment(twins, _PAPER | {"horizon": 4_560, "epsilon": 0.1}),
    "gan": Experiment(gan, {"hidden": 16, "batch_size": 64, "lr": 0.05, "steps": 2_000}),
}
_QUICK: dict[str, Any] = {"steps": 30, "horizon": 10, "hidden": 2}


def _above(kind: type, limit: int) -> Callable[[str], float]:
    """An argparse type for a finite number of this `kind` that is greater than `limit`."""

    def number(text: str) -> float:
        if not limit < (value := kind(text)) < 2**63 or not math.isfinite(value):
            raise argparse.ArgumentTypeError(f"must be a finite number above {limit}")
        return value

    return number


_OPTIONS: dict[str, dict[str, Any]] = {
    "data": {"choices": data.NAMES, "help": "the data set"},
    "model": {"choices": MODELS, "help": "the network"},
    "activation": {"choices": list(ACTIVATIONS), "help": "its activation"},
    "hidden": {"type": _above(int, 0), "help": "hidden units of an MLP"},
    "batch_size": {"type": _above(int, 0), "help": "samples in a minibatch"},
    "lr": {"type": _above(float, 0), "help": "the learning rate"},
    "steps": {"type": _above(int, 3), "help": "steps of training"},
    "horizon": {"type": _above(int, 0), "help": "steps of the tangent map, and of CGD's twins"},
    "epsilon": {"type": _above(float, 0), "help": "the twins' distance at the start"},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    names = parser.add_subparsers(dest="name", required=True)
    for name, (function, defaults) in EXPERIMENTS.items():
        sub = names.add_parser(name, help=function.__doc__, description=function.__doc__)
        sub.add_argument("--seed", type=_above(int, -1), default=0, help="default: 0")
        sub.add_argument("--quick", action="store_true", help="a tiny run, as a check")
        sub.add_argument("--out", type=Path, help=f"its folder (default: runs/{name}-...)")
        for key, default in defaults.items():
            option = dict(_OPTIONS[key])
            option["help"] += f" (default: {default})"
            sub.add_argument("--" + key.replace("_", "-"), **option)
        if "data" in defaults:
            where = "the folder of its files, which are downloaded if absent (default: data)"
            sub.add_argument("--data-dir", type=Path, default=Path("data"), help=where)
            sub.add_argument("--mirror", metavar="URL", help="download from here instead")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the experiment that the command line names, and return the exit status."""
    given = _parser().parse_args(arguments)
    function, defaults = EXPERIMENTS[given.name]
    quick = _QUICK if given.quick else {}
    chosen = {key: getattr(given, key) or quick.get(key, value) for key, value in defaults.items()}
    parts = (given.name, chosen.get("data"), f"seed{given.seed}", "quick" if quick else None)
    folder = given.out or Path("runs", "-".join(filter(None, parts)))
    try:
        loaded = []
        if "data" in chosen:
            loaded.append(data.load(chosen["data"], given.data_dir.expanduser(), given.mirror))
            chosen["training_images"] = len(loaded[0].train.labels)
        function(Run(folder.expanduser(), Settings(given.name, given.seed, **chosen)), *loaded)
    except O2Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as missing:  # Only some data sets need scikit-learn.
        print(_NOT_INSTALLED.format(missing), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
