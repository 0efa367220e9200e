"""A convolutional network of 1.2 million parameters, for 28 x 28 grey images."""

from torch import Tensor, nn


class Network(nn.Sequential):
    def __init__(self, width: int = 768) -> None:
        super().__init__(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, width),
            nn.ReLU(),
            nn.Linear(width, 10),
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(pixels.unsqueeze(1) / 128 - 0.5)


def build() -> nn.Module:
    return Network()


def small() -> nn.Module:
    """This one has 60,000 parameters."""
    return Network(35)
