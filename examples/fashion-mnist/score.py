"""Score a trained model on the 10,000 test images, with PyTorch alone.

python score.py OUT
"""

import gzip
import json
import sys
from pathlib import Path

import torch
from model import build
from safetensors.torch import load_file

DATA = Path("/usr/share/datasets/fashion-mnist")


def read_idx(name: str, header_bytes: int) -> torch.Tensor:
    content = bytearray(gzip.decompress((DATA / name).read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes)


def main() -> None:
    module = build()
    module.load_state_dict(load_file(Path(sys.argv[1], "model.safetensors")))
    module.eval()
    images = read_idx("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28).float()
    labels = read_idx("t10k-labels-idx1-ubyte.gz", 8)
    with torch.no_grad():
        predicted = torch.cat([module(batch).argmax(1) for batch in images.split(256)])
    print(json.dumps({"accuracy": (predicted == labels).float().mean().item()}))


if __name__ == "__main__":
    main()
