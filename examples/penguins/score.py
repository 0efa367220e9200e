"""Score either model on test.csv, with PyTorch alone: python score.py OUT"""

import csv
import json
import runpy
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

out = Path(sys.argv[1])
model = runpy.run_path(str(out / "model.py"))["build"]().eval()
model.load_state_dict(load_file(out / "model.safetensors"))
about = json.loads((out / "preprocessing.json").read_text())

with Path(__file__).with_name("test.csv").open() as file:
    rows = list(csv.DictReader(file))
x = torch.tensor([[float(row[name]) for name in about["features"]] for row in rows])
mean, std = (torch.tensor(about["normalization"][key]) for key in ("mean", "std"))
output = model((x - mean) / std).detach()

if about["classes"]:
    y = torch.tensor([about["classes"].index(row["species"]) for row in rows])
    accuracy = (output.argmax(1) == y).float().mean().item()
    print(json.dumps({"loss": functional.cross_entropy(output, y).item(), "accuracy": accuracy}))
else:
    y = torch.tensor([float(row["body_mass_g"]) for row in rows])
    print(json.dumps({"loss": functional.mse_loss(output[:, 0], y).item()}))
