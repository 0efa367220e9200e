"""Score the model on the test text, with PyTorch alone: python score.py OUT"""

import json
import runpy
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn import functional

here, out = Path(__file__).parent, Path(sys.argv[1])
model = runpy.run_path(str(here / "model.py"))["build"]().eval()
model.load_state_dict(load_file(out / "model.safetensors"))
context = json.loads((out / "preprocessing.json").read_text())["context"]

text = (here / "../data/bible-test.txt").read_bytes()
rows = torch.tensor(list(text)).unfold(0, context + 1, context)
output, y = model(rows[:, :-1]).detach().flatten(0, 1), rows[:, 1:].flatten()

accuracy = (output.argmax(1) == y).float().mean().item()
print(json.dumps({"loss": functional.cross_entropy(output, y).item(), "accuracy": accuracy}))
