"""Score the adapters on the test text, with transformers and peft alone: python score.py OUT"""

import json
import sys
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

out = Path(sys.argv[1])
config = PeftConfig.from_pretrained(out)
base = AutoModelForCausalLM.from_pretrained(
    config.base_model_name_or_path, revision=config.revision
)
model = PeftModel.from_pretrained(base, out).eval()
tokenizer = AutoTokenizer.from_pretrained(out)
context = json.loads((out / "preprocessing.json").read_text())["context"]

text = (Path(__file__).parent / "../data/bible-test.txt").read_text()
rows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, context + 1, context)
with torch.no_grad():
    losses = [functional.cross_entropy(model(row[None, :-1]).logits[0], row[1:]) for row in rows]

print(json.dumps({"loss": torch.stack(losses).mean().item()}))
