"""Score the model on the test images, with PyTorch and Pillow alone: python score.py OUT"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

out = Path(sys.argv[1])
model = runpy.run_path(str(out / "model.py"))["build"]().eval()
model.load_state_dict(load_file(out / "model.safetensors"))
about = json.loads((out / "preprocessing.json").read_text())

files = sorted(Path(__file__).parent.glob("../data/clothes-test/*/*.png"))
pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
x = torch.tensor(pixels).permute(0, 3, 1, 2).float()
x = (x - about["normalization"]["mean"]) / about["normalization"]["std"]
y = torch.tensor([about["classes"].index(file.parent.name) for file in files])
with torch.no_grad():
    output = torch.cat([model(batch) for batch in x.split(100)])

accuracy = (output.argmax(1) == y).float().mean().item()
print(json.dumps({"loss": functional.cross_entropy(output, y).item(), "accuracy": accuracy}))
