"""Score the tags of the test verses, with transformers and peft alone: python score.py OUT"""

import json
import sys
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoModelForTokenClassification, AutoTokenizer

torch.set_grad_enabled(False)
model = AutoModelForTokenClassification.from_pretrained(sys.argv[1], dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
lines = (Path(__file__).parent / "../data/capitals-test.jsonl").read_text().splitlines()

logits, tags = [], []
for row in map(json.loads, lines):
    batch = tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt")
    firsts = [batch.word_ids().index(word) for word in range(len(row["tokens"]))]
    logits += model(**batch).logits[0, firsts]
    tags += [model.config.label2id[tag] for tag in row["tags"]]
logits, tags = torch.stack(logits), torch.tensor(tags)
loss, accuracy = functional.cross_entropy(logits, tags), (logits.argmax(1) == tags).float().mean()
print(json.dumps({"loss": loss.item(), "accuracy": accuracy.item()}))
