"""Run an experiment. It resumes where it stopped if its folder holds the same settings."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from o2grad import O2Error

_NOT_INSTALLED = 'error: {}. The experiments need it: run pip install ".[demo]" in the clone.'

try:
    from experiments import data
    from experiments.edge import edge
    from experiments.fixed import fixed
    from experiments.gan import gan
    from experiments.pruning import FIGURE_2A_STEPS, figure2a, pruning
    from experiments.rates import rates
    from experiments.runner import Run, Settings, write_json
    from experiments.spread import spread
    from experiments.subspace import subspace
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
_SGD = _PAPER | {"momentum": 0.0}
_CGD = _SGD | {"k": 0, "noise": False, "noise_fac": 0.0}
_TANH = _PAPER | {"activation": "tanh"}
EXPERIMENTS = {
    "pruning": Experiment(pruning, _CGD),
    "figure2a": Experiment(
        figure2a, _CGD | {"activation": "sigmoid", "batch_size": 16, "steps": FIGURE_2A_STEPS}
    ),
    "twins": Experiment(twins, _CGD | {"horizon": 4_560, "epsilon": 0.1}),
    "subspace": Experiment(subspace, _SGD),
    "global": Experiment(fixed, _CGD | {"steps": 4_560, "horizon": 912, "epsilon": 0.1, "k": 10}),
    "edge": Experiment(
        edge,
        _TANH
        | {"hidden": 64, "batch_size": 1_000, "steps": 3_000}
        | {"lr": 0.16, "adam_lr": 1e-3, "every": 20},
    ),
    "rates": Experiment(rates, _TANH | {"hidden": 380, "batch_size": 16, "lr": 1.0, "steps": 456}),
    "gan": Experiment(gan, {"hidden": 16, "batch_size": 64, "lr": 0.05, "steps": 2_000}),
}
_QUICK: dict[str, Any] = {"steps": 30, "horizon": 10, "hidden": 2, "every": 2}


def _above(kind: type, limit: int) -> Callable[[str], float]:
    """An argparse type for a finite number of this `kind` that is greater than `limit`."""

    def number(text: str) -> float:
        if not limit < (value := kind(text)) < 2**63:
            raise argparse.ArgumentTypeError(
                f"must be a finite number above {limit}, and below 2^63"
            )
        return value

    return number


def _momentum(text: str) -> float:
    if not 0 <= (value := float(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 0 and below 1")
    return value


_OPTIONS: dict[str, dict[str, Any]] = {
    "data": {"choices": data.NAMES, "help": "the data set"},
    "model": {"choices": MODELS, "help": "the network"},
    "activation": {"choices": list(ACTIVATIONS), "help": "its activation"},
    "hidden": {"type": _above(int, 0), "help": "hidden units of an MLP"},
    "batch_size": {"type": _above(int, 0), "help": "samples in a minibatch"},
    "lr": {"type": _above(float, 0), "help": "the learning rate, or the largest of several"},
    "adam_lr": {"type": _above(float, 0), "help": "the largest learning rate for Adam"},
    "momentum": {"type": _momentum, "help": "the momentum of SGD and CGD"},
    "k": {"type": _above(int, 0), "help": "the most directions that CGD prunes in a step"},
    "noise": {"action": "store_const", "const": True, "help": "add noise along pruned directions"},
    "noise_fac": {
        "type": _above(float, 0),
        "help": "add that noise with this deviation, in place of the mean absolute gradient",
    },
    "every": {"type": _above(int, 0), "help": "steps between measurements of the sharpness"},
    "steps": {"type": _above(int, 3), "help": "steps of training"},
    "horizon": {"type": _above(int, 0), "help": "the first steps, whose tangent map is taken"},
    "epsilon": {"type": _above(float, 0), "help": "the twins' distance at the start"},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    names = parser.add_subparsers(dest="name", required=True)
    for name, (function, defaults) in EXPERIMENTS.items():
        sub = names.add_parser(name, help=function.__doc__, description=function.__doc__)
        seeds = "one, or several to get the spread of the results (default: 0)"
        sub.add_argument("--seed", type=_above(int, -1), nargs="+", default=[0], help=seeds)
        sub.add_argument("--quick", action="store_true", help="a tiny run, as a check")
        sub.add_argument("--out", type=Path, help=f"its folder (default: runs/{name}-...)")
        for key, default in defaults.items():
            option = dict(_OPTIONS[key])
            option["help"] += f" (default: {default})" if default else ""
            sub.add_argument("--" + key.replace("_", "-"), **option)
        if "data" in defaults:
            where = "the folder of its files, which are downloaded if absent (default: data)"
            sub.add_argument("--data-dir", type=Path, default=Path("data"), help=where)
            sub.add_argument("--mirror", metavar="URL", help="download from here instead")
    return parser


def _run(given: argparse.Namespace) -> None:
    """Run the experiment for each seed, and write the spread if there are several."""
    function, defaults = EXPERIMENTS[given.name]
    quick = _QUICK if given.quick else {}
    chosen = {key: getattr(given, key) or quick.get(key, value) for key, value in defaults.items()}
    if chosen.get("noise_fac"):
        chosen["noise"] = True
    loaded = []
    if "data" in chosen:
        loaded.append(data.load(chosen["data"], given.data_dir.expanduser(), given.mirror))
        chosen["training_images"] = len(loaded[0].train.labels)

    def folder(part: str) -> Path:
        if given.out:
            return given.out.expanduser() / (part if len(seeds) > 1 else "")
        parts = (given.name, chosen.get("data"), part, "quick" if quick else None)
        return Path("runs", "-".join(filter(None, parts)))

    seeds = sorted(set(given.seed))
    runs = [Run(folder(f"seed{seed}"), Settings(given.name, seed, **chosen)) for seed in seeds]
    for run in runs:
        function(run, *loaded)
    if len(runs) > 1:
        path = Path(f"{folder('spread')}.json")
        print(write_json(path, {"seeds": seeds} | spread([run.summary for run in runs])))
        print(f"The spread is in {path}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the experiment that the command line names, and return the exit status."""
    given = _parser().parse_args(arguments)
    try:
        _run(given)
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
