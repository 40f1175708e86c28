"""A `Monitor` for Hugging Face's `Trainer`."""

from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback

from o2grad.files import replacing
from o2grad.integrations.callback import DeferredMonitor, only_model
from o2grad.model import O2Model

__all__ = ["TrainerMonitor"]


class TrainerMonitor(DeferredMonitor, TrainerCallback):
    """Follows ``Trainer(O2Model(net))`` with a `Monitor`, and watches the net's own loss.

    Each entry goes into ``trainer.state.log_history``, and to a ``log`` among the options. Each
    checkpoint gets a file ``monitor.pt``, from which a run in the same `output_dir` resumes. In
    mixed precision, or with a loss from outside the net, pass fixed ``batches``.

    Args:
        **options: The keywords of `Monitor`, such as ``every``.

    Raises:
        O2Error: When training starts, unless the model is an `O2Model`.
    """

    _hook: RemovableHandle | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, optimizer = only_model(kwargs["model"]), kwargs["optimizer"]
        if state.global_step and (path := _file(args, state)).exists():
            self._loaded = torch.load(path, map_location="cpu", weights_only=True)
        # Accelerate's wrapper has no hooks of its own.
        self._start(
            model, getattr(optimizer, "optimizer", optimizer), lambda _: None, state.global_step
        )
        self._logged = len(self.history)
        if self._options.get("batches") is None:
            self._hook = model.register_forward_hook(_watch_own_loss)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.log_history += map(dict, self.history[self._logged :])
        self._logged = len(self.history)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._monitor and state.is_world_process_zero and _file(args, state).parent.exists():
            with replacing(_file(args, state)) as draft:
                torch.save(self._monitor.state_dict(), draft)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        super()._stop()
        if self._hook:
            self._hook.remove()


def _file(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", "monitor.pt")


def _watch_own_loss(model: O2Model, _: Any, output: Any) -> None:
    if isinstance(output, MutableMapping) and getattr(output.get("loss"), "requires_grad", False):
        output["loss"] = model.watch(output["loss"])
