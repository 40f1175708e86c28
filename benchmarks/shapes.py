"""Further shapes and layer families, to show that speed does not hang on the nine workloads."""

from torch import nn

from benchmarks.workloads import BatchNormResNet, Transformer, mlp, small_cnn, workload


def strided_cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.GELU()),
        *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.GELU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )


def unpooled_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, padding=1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
    )


def signal_cnn():
    return nn.Sequential(
        *(nn.Conv1d(2, 12, 7), nn.ReLU(), nn.MaxPool1d(4), nn.Conv1d(12, 12, 5, groups=3)),
        *(nn.SiLU(), nn.AvgPool1d(2), nn.Flatten(), nn.Linear(60, 10)),
    )


def decoder():
    return nn.Sequential(
        *(nn.Linear(8, 64), nn.Unflatten(1, (16, 2, 2)), nn.ConvTranspose2d(16, 8, 4, 2, 1)),
        *(nn.GroupNorm(2, 8), nn.Tanh(), nn.ConvTranspose2d(8, 2, 4, 2, 1)),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )


def batch_norm(width):
    """Without running statistics, which the baseline cannot update."""
    return nn.BatchNorm1d(width, track_running_stats=False)


def normalised_mlp(norm):
    return nn.Sequential(
        *(nn.Linear(64, 40), norm(40), nn.ReLU(), nn.Linear(40, 30), norm(30), nn.ReLU()),
        nn.Linear(30, 10),
    )


class Recurrent(nn.Module):
    """A GRU's weights are shared between steps."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 12, batch_first=True)
        self.head = nn.Linear(12, 10)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


SHAPES = {
    "digits-mlp-b32": workload(lambda: mlp(64, 32, 10), 32, 64),
    "wide-mlp-b16": workload(lambda: mlp(12, 300, 10), 16, 12),
    "usps-mlp-b1024": workload(lambda: mlp(256, 20, 10), 1024, 256),
    "narrow-mlp-b32": workload(lambda: mlp(*[12] * 13, 10, activation=nn.Tanh), 32, 12),
    "ln-mlp-b64": workload(lambda: normalised_mlp(nn.LayerNorm), 64, 64),
    "bn-mlp-b32": workload(lambda: normalised_mlp(batch_norm), 32, 64),
    "wide-cnn-b16": workload(lambda: small_cnn(8), 16, 1, 16, 16),
    "strided-cnn-b16": workload(strided_cnn, 16, 3, 16, 16),
    "unpooled-cnn-b16": workload(unpooled_cnn, 16, 1, 12, 12),
    "signal-cnn-b32": workload(signal_cnn, 32, 2, 64),
    "decoder-b16": workload(decoder, 16, 8),
    "bn-resnet-w6-b8": workload(lambda: BatchNormResNet(6, 3), 8, 3, 12, 12),
    "transformer-t24-b4": workload(Transformer, 4, 24, tokens=True),
    "gru-t10-b16": workload(Recurrent, 16, 10, 8),
}
