"""An `O2Model` inside a Lightning training loop."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from o2grad import Lyapunov, O2Model
from tests.helpers.oracle import assert_exact, loop_hessian

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]


class Classifier(lightning.LightningModule):
    def __init__(self, watching=True):
        super().__init__()
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))
        self.model = O2Model(net, nn.CrossEntropyLoss())
        if not watching:
            self.model.disable_o2backprop()

    def training_step(self, batch, _):
        loss = self.model.criterion(self.model(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, _):
        self.log("held out", self.model.criterion(self.model(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)


def reference(net, batch):
    net = copy.deepcopy(net)
    return loop_hessian(lambda: F.cross_entropy(net(batch[0]), batch[1]), net)


class Checker(lightning.Callback):
    """Reads in each hook, and counts the reads. Lightning divides the loss when it accumulates."""

    def __init__(self):
        self.reads = 0

    def on_train_batch_start(self, trainer, module, batch, _):
        self.expected = reference(module.model.module, batch) / trainer.accumulate_grad_batches

    def check(self, trainer, module, *_):
        assert_exact(module.model.get_hessian(), self.expected)
        self.reads += 1

    on_after_backward = on_before_optimizer_step = on_train_batch_end = check
    on_validation_batch_end = on_train_epoch_end = check


def loader():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(20, 3, generator=generator)
    return DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), batch_size=5)


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    usual = {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0}
    return lightning.Trainer(**quiet | usual | options)


def test_every_hook_reads_the_last_backward_and_training_is_unchanged():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "val_check_interval": 2}
    module, plain, checker = Classifier(), Classifier(watching=False), Checker()
    plain.load_state_dict(module.state_dict())
    trainer(callbacks=checker, **options).fit(module, loader(), loader())
    trainer(**options).fit(plain, loader(), loader())
    assert checker.reads == 4 + 2 + 4 + 8 + 1
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_accumulated_batches_add_up():
    class Adder(Checker):
        total = wanted = 0

        def on_after_backward(self, trainer, module):
            self.total += module.model.hessian()
            self.wanted += self.expected

    trainer(callbacks=(adder := Adder()), accumulate_grad_batches=4).fit(Classifier(), loader())
    assert_exact(adder.total.to_dense(), adder.wanted)


def test_checkpoints_load_and_resume(tmp_path):
    module, first = Classifier(), trainer()
    first.fit(module, loader())
    first.save_checkpoint(path := tmp_path / "last.ckpt")
    loaded, batch = Classifier.load_from_checkpoint(path, weights_only=True), next(iter(loader()))
    assert_exact(loaded.model.get_hessian_from_input(*batch), reference(module.model.module, batch))
    checker = Checker()
    trainer(callbacks=checker, max_epochs=2).fit(module, loader(), ckpt_path=path)
    assert checker.reads == 3 * 4 + 1


def test_reads_during_validation_which_runs_in_inference_mode():
    found = []

    class Validator(lightning.Callback):
        def on_validation_batch_end(self, trainer, module, output, batch, _):
            assert torch.is_inference_mode_enabled()
            found.append(module.model.get_hessian_from_input(*batch))

        def on_validation_epoch_end(self, trainer, module):
            found.append(module.model.hessian_over(trainer.val_dataloaders).to_dense())

    module = Classifier()
    trainer(callbacks=Validator()).validate(module, loader(), verbose=False)
    expected = reference(module.model.module.eval(), loader().dataset.tensors)
    assert_exact(sum(found[:4]) / 4, expected)
    assert_exact(found[4], expected)


def test_lyapunov_follows_the_trainers_optimizer():
    class Follower(lightning.Callback):
        def on_train_start(self, trainer, module):
            self.lyapunov = Lyapunov(module.model, trainer.optimizers[0], k="all")

    module, follower = Classifier(), Follower()
    twin = copy.deepcopy(module)
    trainer(callbacks=follower, accumulate_grad_batches=2).fit(module, loader())
    model, optimizer = twin.model, twin.configure_optimizers()
    by_hand = Lyapunov(model, optimizer, k="all")
    for step, (x, y) in enumerate(loader()):
        (model.criterion(model(x), y) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_exact(follower.lyapunov.exponents(), by_hand.exponents())
