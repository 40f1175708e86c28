"""ResNet-18, -50 and -152 (He et al., 2016), with the stride on the 3 × 3 convolution."""

from collections import OrderedDict

from torch import nn

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 152: (3, 8, 36, 3)}


def _convolution(fan_in, fan_out, kernel, stride=1):
    return nn.Conv2d(fan_in, fan_out, kernel, stride, kernel // 2, bias=False)


def _normalised(fan_in, fan_out, kernel, stride=1):
    return [_convolution(fan_in, fan_out, kernel, stride), nn.BatchNorm2d(fan_out)]


class Block(nn.Module):
    def __init__(self, fan_in, width, stride, bottleneck):
        super().__init__()
        self.fan_out = 4 * width if bottleneck else width
        if bottleneck:
            shapes = [(fan_in, width, 1), (width, width, 3, stride), (width, self.fan_out, 1)]
        else:
            shapes = [(fan_in, width, 3, stride), (width, width, 3)]
        layers = [part for shape in shapes for part in (*_normalised(*shape), nn.ReLU(True))]
        self.body = nn.Sequential(*layers[:-1])
        reshapes = stride != 1 or fan_in != self.fan_out
        self.skip = nn.Sequential(*_normalised(fan_in, self.fan_out, 1, stride) if reshapes else ())

    def forward(self, x):
        out = self.body(x)
        out += self.skip(x)
        return out.relu_()


def resnet(depth, classes=1000):
    """A `Sequential` of the stem, the blocks and the head."""
    stem = nn.Sequential(*_normalised(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    parts, channels = OrderedDict(stem=stem), 64
    for stage, count in enumerate(BLOCKS[depth]):
        for index in range(count):
            stride = 2 if stage and not index else 1
            block = Block(channels, 64 * 2**stage, stride, bottleneck=depth >= 50)
            parts[f"block{stage + 1}_{index + 1}"], channels = block, block.fan_out
    parts["head"] = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    )
    return nn.Sequential(parts)
