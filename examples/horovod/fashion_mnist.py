"""A script in Horovod's usual shape. Only the import of `hvd` is Tensorbid's.

    tensorbid rig -np 2 fashion_mnist.py
    python fashion_mnist.py

The data comes from Debian or Ubuntu: apt install dataset-fashion-mnist
"""

import argparse
import gzip
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import tensorbid.hvd as hvd  # in place of: import horovod.torch as hvd

parser = argparse.ArgumentParser(description="Train a small CNN on Fashion-MNIST.")
parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
parser.add_argument("--lr", type=float, default=0.01, help="for one rank")
parser.add_argument("--limit", type=int, help="use only this many images of each set")
parser.add_argument("--fp16-allreduce", action="store_true")
parser.add_argument("--save", type=Path, help="where rank 0 writes the weights")


def load(arguments, part):
    def read(kind, header_bytes):
        content = gzip.decompress((arguments.data / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    images = read("images-idx3", 16).view(-1, 1, 28, 28)[: arguments.limit] / 255
    dataset = TensorDataset(images, read("labels-idx1", 8)[: arguments.limit].long())
    # Each rank reads its own share.
    sampler = DistributedSampler(dataset, num_replicas=hvd.size(), rank=hvd.rank())
    return DataLoader(dataset, arguments.batch_size, sampler=sampler)


def build():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU()

    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


def train(model, optimizer, loader, device):
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
        optimizer.step()


@torch.no_grad()
def score(model, loader, device):
    model.eval()
    right = sum((model(x.to(device)).argmax(1).cpu() == y).sum() for x, y in loader)
    return hvd.allreduce(right / len(loader.sampler), name="accuracy").item()


def main():
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"there is no {arguments.data}: sudo apt install dataset-fashion-mnist")
    hvd.init()
    torch.manual_seed(hvd.rank())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(hvd.local_rank())
    training, held_out = load(arguments, "train"), load(arguments, "t10k")

    model = build().to(device)
    # The combined batch grows with the ranks, and so may the rate.
    optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr * hvd.size(), momentum=0.9)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        named_parameters=model.named_parameters(),
        compression=hvd.Compression.fp16 if arguments.fp16_allreduce else hvd.Compression.none,
    )

    for epoch in range(1, arguments.epochs + 1):
        training.sampler.set_epoch(epoch)
        train(model, optimizer, training, device)
        accuracy = score(model, held_out, device)
        if hvd.rank() == 0:
            print(f"Epoch {epoch}, {hvd.size()} ranks: held-out accuracy {accuracy:.3f}")
    if arguments.save and hvd.rank() == 0:
        torch.save(model.state_dict(), arguments.save)


if __name__ == "__main__":
    main()
