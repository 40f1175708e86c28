import copy

import lightning
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader, TensorDataset

from o2grad import O2Error, O2Model
from o2grad.integrations.lightning import LightningMonitor
from o2grad.integrations.transformers import TrainerMonitor
from tests.helpers.oracle import loop_hessian
from tests.model.test_lightning import Classifier, pytestmark, reference  # noqa: F401


def top(matrix):
    return pytest.approx(torch.linalg.eigvalsh(matrix)[-1].item(), rel=1e-5)


def test_lightning_accumulates_logs_and_resumes(tmp_path):
    loader = DataLoader(TensorDataset(torch.randn(16, 3), torch.randint(2, (16,))), batch_size=4)
    module, logger = Classifier(), lightning.pytorch.loggers.CSVLogger(tmp_path)
    first, second, *_ = (reference(module.model.module, batch) for batch in loader)

    def fit(epochs, **options):
        quiet = {
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "limit_val_batches": 0,
        }
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accumulate_grad_batches=2,
            callbacks=(monitor := LightningMonitor(tol=1e-4)),
            logger=logger,
            enable_checkpointing=False,
            accelerator="cpu",
            **quiet,
        )
        trainer.fit(module, loader, **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return monitor.history

    before = fit(1)
    assert before[0]["sharpness"] == top((first + second) / 2)
    assert "sharpness" in next(tmp_path.rglob("metrics.csv")).read_text()
    after = fit(2, ckpt_path=tmp_path / "last.ckpt")
    assert [entry["step"] for entry in after] == [0, 1, 2, 3] and after[:2] == before


def test_hugging_face_accumulates_logs_and_resumes(tmp_path):
    sizes = {"hidden_size": 2, "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 3}
    net = hf.BertForSequenceClassification(
        hf.BertConfig(
            **sizes, max_position_embeddings=2, hidden_dropout_prob=0, initializer_range=1.0
        )
    )
    net.accepts_loss_kwargs = False  # Or the Trainer would leave the division by two to the net.
    words, labels = torch.randint(1, 3, (4, 2)), torch.tensor([0, 1, 1, 0])
    data = [{"input_ids": x, "labels": y} for x, y in zip(words, labels, strict=True)]
    expected = loop_hessian(lambda: net(words, labels=labels).loss, net)

    def train(model, **options):
        arguments = hf.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_steps=2,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        monitor = TrainerMonitor(tol=1e-4)
        trainer = hf.Trainer(model, arguments, train_dataset=data, callbacks=[monitor])
        trainer.train(**options)
        assert [
            entry for entry in trainer.state.log_history if "sharpness" in entry
        ] == monitor.history
        return monitor.history

    whole = train(O2Model(copy.deepcopy(net)))
    assert whole[0]["sharpness"] == top(expected) and whole[0]["preconditioned_sharpness"] > 0
    resumed = train(O2Model(net), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed == [pytest.approx(entry) for entry in whole]
    with pytest.raises(O2Error, match="needs one O2Model"):
        train(net)
