"""Score the test verses, with transformers and peft alone: python score.py OUT"""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForSeq2SeqLM
from torch.nn import functional
from transformers import AutoTokenizer

torch.set_grad_enabled(False)
model = AutoPeftModelForSeq2SeqLM.from_pretrained(sys.argv[1], dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
lines = (Path(__file__).parent / "../data/punctuation-test.jsonl").read_text().splitlines()

losses = []
for row in map(json.loads, lines):
    batch = tokenizer(row["source"], text_target=row["target"], return_tensors="pt")
    losses += functional.cross_entropy(model(**batch).logits[0], batch.labels[0], reduction="none")
print(json.dumps({"loss": torch.stack(losses).mean().item()}))
