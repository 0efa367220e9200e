"""A language model over bytes, whose output layer shares the embedding's weights."""

from torch import Tensor, nn


class ByteLSTM(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 256)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, tokens: Tensor) -> Tensor:
        """From (batch, length) bytes to the scores of each next byte."""
        return self.head(self.lstm(self.embed(tokens))[0])


def build() -> nn.Module:
    return ByteLSTM()
