"""Running an experiment in stages, each of which resumes from its own checkpoint."""

import csv
import json
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import trange

from o2grad import O2Error
from o2grad.files import replacing

VERSION = 1
# Seconds between checkpoints, unless writing them would then take over a twentieth of the time.
CHECKPOINT_SECONDS = 5.0


@dataclass(frozen=True)
class Settings:
    """All that a result depends on. An experiment leaves empty what it does not use."""

    name: str
    seed: int
    steps: int
    lr: float
    batch_size: int
    hidden: int
    data: str = ""
    model: str = ""
    activation: str = ""
    horizon: int = 0
    epsilon: float = 0.0
    training_images: int = 0
    momentum: float = 0.0
    k: int = 0
    noise: bool = False
    noise_fac: float = 0.0
    adam_lr: float = 0.0
    every: int = 0


class Task(ABC):
    """A loop in which each step depends only on its number and on the states of `stateful`."""

    stateful: list[Any]
    """The objects whose `state_dict` a checkpoint holds, in a fixed order."""

    @abstractmethod
    def step(self, number: int) -> dict[str, float]:
        """Take a step, and return its row of the results."""

    def findings(self) -> dict[str, Any]:
        """What is measured after the last step."""
        return {}


class Outcome(NamedTuple):
    """A finished stage: a column for each value that its steps returned, and its `findings`."""

    columns: dict[str, Tensor]
    findings: dict[str, Any]


class Run:
    """A folder with `settings.json`, checkpoints, and in the end the results."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.settings = folder, settings
        self.summary: dict[str, Any] = {}
        """What `report` was given."""
        self._outcomes: dict[str, Outcome] = {}
        used = {key: value for key, value in asdict(settings).items() if value or key == "seed"}
        wanted = {"version": VERSION} | used
        path = folder / "settings.json"
        try:
            (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
            if path.exists():
                _require_same(dict(json.loads(path.read_bytes())), wanted, folder)
            elif any((folder / "checkpoints").glob("*.pt")):
                raise ValueError("it is missing, although there are checkpoints")
        except (OSError, ValueError, TypeError) as error:
            raise O2Error(f"Cannot use {path}: {error}. Pass another --out.") from error
        write_json(path, wanted)

    def stage(self, name: str, steps: int, build: Callable[[], Task]) -> Outcome:
        """Run the task that `build` makes for `steps` steps, resuming from the stage's checkpoint.

        A stage that has finished before is only loaded.
        """
        path = self._checkpoint(name)
        saved: dict[str, Any] = _load(path) if path.exists() else {"done": 0, "columns": {}}
        if "findings" not in saved:
            saved = _finish(build(), saved, path, name, steps)
        self._outcomes[name] = Outcome(saved["columns"], saved["findings"])
        return self._outcomes[name]

    def once(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `measure` returns. It is a stage without steps, so an interruption restarts it."""
        if not (path := self._checkpoint(name)).exists():
            _save(path, {"done": 0, "columns": {}, "findings": measure()})
        return _load(path)["findings"]

    def _checkpoint(self, stage: str) -> Path:
        return self.folder / "checkpoints" / f"{stage.replace(' ', '-')}.pt"

    def report(self, figure: Figure, summary: dict[str, Any]) -> None:
        """Write every stage's columns to `results.csv`, and the figure and summary beside it."""
        names = dict.fromkeys(c for outcome in self._outcomes.values() for c in outcome.columns)
        with replacing(self.folder / "results.csv") as draft, draft.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["run", "step", *names])
            writer.writeheader()
            for run, (columns, _) in self._outcomes.items():
                rows = zip(*(column.tolist() for column in columns.values()), strict=True)
                for step, row in enumerate(rows, 1):
                    values = {name: f"{x:.9g}" for name, x in zip(columns, row, strict=True)}
                    writer.writerow({"run": run, "step": step, **values})
        with replacing(self.folder / "figure.png") as draft:
            figure.savefig(draft, format="png", dpi=90)
        self.summary = summary
        print(write_json(self.folder / "summary.json", summary))
        print(f"The results are in {self.folder}")


def _finish(task: Task, saved: dict[str, Any], path: Path, name: str, steps: int) -> dict[str, Any]:
    """Take the steps that the `saved` checkpoint lacks, and return the final checkpoint."""
    if saved["done"]:
        for part, state in zip(task.stateful, saved.pop("parts"), strict=True):
            part.load_state_dict(state)
    columns = {key: column.tolist() for key, column in saved["columns"].items()}

    def save(done: int, **more: Any) -> dict[str, Any]:
        tensors = {key: torch.tensor(c, dtype=torch.float64) for key, c in columns.items()}
        return _save(path, {"done": done, "columns": tensors, **more})

    due = time.monotonic() + CHECKPOINT_SECONDS
    done = saved["done"]
    for number in trange(done, steps, desc=name, initial=done, total=steps, mininterval=0.5):
        for key, value in task.step(number).items():
            columns.setdefault(key, []).append(value)
        if (now := time.monotonic()) >= due or number + 1 == steps:
            save(number + 1, parts=[part.state_dict() for part in task.stateful])
            due = now + CHECKPOINT_SECONDS * max(1, 4 * (time.monotonic() - now))
    return save(steps, findings=task.findings())


def _save(path: Path, contents: dict[str, Any]) -> dict[str, Any]:
    with replacing(path) as draft:
        torch.save(contents, draft)
    return contents


def _load(path: Path) -> dict[str, Any]:
    try:
        saved = torch.load(path, weights_only=True)
        if not (isinstance(saved, dict) and {"done", "columns"} <= set(saved)):
            raise ValueError("not a checkpoint")
    except (OSError, EOFError, RuntimeError, LookupError, ValueError, pickle.PickleError) as error:
        raise O2Error(f"{path} is damaged. Delete it to repeat that part of the run.") from error
    return saved


def _require_same(found: dict[str, Any], wanted: dict[str, Any], folder: Path) -> None:
    """Raise unless the settings `found` in the folder are the `wanted` ones."""
    for key in wanted | found:
        if found.get(key) != wanted.get(key):
            raise O2Error(
                f"{folder} holds a run with {key} = {found.get(key)!r}, not {wanted.get(key)!r}. "
                "Repeat its settings to resume it, or pass another --out."
            )


def write_json(path: Path, contents: dict[str, Any]) -> str:
    """Write the file whole or not at all, and return its text."""
    text = json.dumps(contents, indent=2)
    with replacing(path) as draft:
        draft.write_text(text + "\n")
    return text
