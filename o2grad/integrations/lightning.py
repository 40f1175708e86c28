"""A `Monitor` for Lightning's `Trainer`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from o2grad.errors import O2Error
from o2grad.integrations.callback import DeferredMonitor, only_model

__all__ = ["LightningMonitor"]


class LightningMonitor(DeferredMonitor, Callback):
    """Follows the module's `O2Model` with a `Monitor`, and sends each entry to the loggers.

    `training_step` must return a watched loss, unless there are fixed `batches`. The trainer's
    checkpoints hold the monitor's state.

    Args:
        **options: The keywords of `Monitor`, such as ``every``.

    Raises:
        O2Error: When training starts, unless there is one `O2Model` and one optimizer.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) != 1:
            raise O2Error(
                "LightningMonitor follows a single optimizer. Make a Monitor(model, optimizer) "
                "for each in on_train_start()."
            )

        def log(entry: dict[str, float]) -> None:
            step = int(entry.pop("step"))
            for logger in trainer.loggers:
                logger.log_metrics(entry, step)

        self._start(only_model(pl_module), trainer.optimizers[0], log, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._stop()

    def state_dict(self) -> dict[str, Any]:
        return self._monitor.state_dict() if self._monitor else dict(self._loaded)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
