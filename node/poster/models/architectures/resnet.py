"""These residual networks use torchvision's tensor names, so its and timm's weights load."""

from torch import Tensor, nn
from torch.nn import functional

from node.poster.models.architectures.layers import AsImage, Rescale


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions, or a bottleneck of three that ends four times as wide."""

    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            plan = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.depth = len(plan)
        for number, (before, after, size, step) in enumerate(plan, 1):
            convolution = nn.Conv2d(before, after, size, step, size // 2, bias=False)
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", norm := nn.BatchNorm2d(after))
        nn.init.zeros_(norm.weight)  # Each block starts as the identity.
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != self.outputs:
            self.downsample.append(nn.Conv2d(inputs, self.outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(self.outputs))

    def forward(self, x: Tensor) -> Tensor:
        hidden = x
        for number in range(1, self.depth + 1):
            hidden = self.get_submodule(f"conv{number}")(hidden.relu() if number > 1 else hidden)
            hidden = self.get_submodule(f"bn{number}")(hidden)
        return functional.relu(hidden + self.downsample(x))


class ResNet(nn.Sequential):
    def __init__(
        self, shape: tuple[int, ...], outputs: int, rescale: bool, stages: list[int], large: bool
    ) -> None:
        super().__init__()
        self.as_image = AsImage(shape)
        channels, size, stride = (64, 7, 2) if large else (16, 3, 1)
        self.conv1 = nn.Conv2d(
            self.as_image.shape[0], channels, size, stride, size // 2, bias=False
        )
        self.bn1 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, 2, 1) if large else nn.Identity()
        for stage, count in enumerate(stages):
            blocks = nn.Sequential()
            for number in range(count):
                stride = 2 if stage and not number else 1
                blocks.append(
                    block := ResidualBlock(channels, self.bn1.num_features << stage, stride, large)
                )
                channels = block.outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(channels, outputs)
        self.rescale = Rescale(outputs) if rescale else nn.Identity()


def resnet20(shape: tuple[int, ...], outputs: int, rescale: bool) -> nn.Module:
    return ResNet(shape, outputs, rescale, [3, 3, 3], large=False)


def resnet50(shape: tuple[int, ...], outputs: int, rescale: bool) -> nn.Module:
    return ResNet(shape, outputs, rescale, [3, 4, 6, 3], large=True)
