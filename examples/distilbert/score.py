"""Score the model on the test verses, with transformers alone: python score.py OUT"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

model = AutoModelForSequenceClassification.from_pretrained(sys.argv[1]).eval()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])

lines = (Path(__file__).parent / "../data/verses-test.jsonl").read_text().splitlines()
rows = [json.loads(line) for line in lines]
x = tokenizer([row["verse"] for row in rows], padding=True, truncation=True, return_tensors="pt")
y = torch.tensor([model.config.label2id[row["book"]] for row in rows])
with torch.no_grad():
    output = model(**x, labels=y)

accuracy = (output.logits.argmax(1) == y).float().mean().item()
print(json.dumps({"loss": output.loss.item(), "accuracy": accuracy}))
