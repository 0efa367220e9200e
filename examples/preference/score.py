"""Score the test pairs by the loss of DPO, with transformers and peft alone: python score.py OUT"""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from torch.nn import functional
from transformers import AutoTokenizer

torch.set_grad_enabled(False)
model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
lines = (Path(__file__).parent / "../data/pairs-test.jsonl").read_text().splitlines()


def losses_of(prompt, answer):
    """Return the loss on each token of an answer, and on the token that ends its turn."""
    asked = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    said = tokenizer.encode(answer["content"] + tokenizer.eos_token, add_special_tokens=False)
    logits = model(input_ids=torch.tensor([asked + said])).logits[0, len(asked) - 1 : -1]
    return functional.cross_entropy(logits, torch.tensor(said), reduction="none")


def lead_of_chosen(pair):
    chosen, rejected = (losses_of(pair["prompt"], *pair[side]) for side in ("chosen", "rejected"))
    return rejected.sum() - chosen.sum()


pairs = list(map(json.loads, lines))
tuned = torch.stack(list(map(lead_of_chosen, pairs)))
with model.disable_adapter():
    margins = tuned - torch.stack(list(map(lead_of_chosen, pairs)))
print(json.dumps({"loss": -functional.logsigmoid(0.1 * margins).mean().item()}))
