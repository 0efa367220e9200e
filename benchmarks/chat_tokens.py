"""The tokens of each format of chats, and which of them are scored, beside those that TRL prepares.

    python -m benchmarks.chat_tokens [TEMPLATE ...]

The templates are those that TRL ships, over SmolLM2's tokenizer with their special tokens added.
Tensorbid gets each as its model has it, and TRL swaps in its own copy that marks the assistant.
"""

import json
import re
import sys
import tempfile
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import datasets
import numpy as np
import transformers
import trl

from node.poster.data.conversations import has_pair, read_answered, read_pair
from node.poster.data.faults import DataError
from node.poster.models.tuning.templates import ChatEncoder

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = {"smollm2": "<|im_end|>", "qwen2_5": "<|im_end|>", "llama3_1": "<|eot_id|>"}
"""Each ends a turn with this token."""
Tokens = tuple[list[int], list[bool]]


def turns(*texts: str) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


CHAT = turns("Name a bird.", "A wren.", "And another, s'il vous plaît?", "A robin.\n\nOr a crow.")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
WITH_TOOLS = [
    *turns("Add 1 and 2."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "It is 3."},
]
SHARED = [{"from": ("human", "gpt")[n % 2], "value": m["content"]} for n, m in enumerate(CHAT)]
FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "messages": ({"messages": [{"role": "system", "content": "Be brief."}, *CHAT]}, None),
    "tool calls": ({"messages": WITH_TOOLS, "tools": json.dumps([TOOL])}, None),
    "ShareGPT": ({"conversations": SHARED}, {"messages": CHAT}),
    "prompt and completion, as chat": ({"prompt": CHAT[:3], "completion": CHAT[3:]}, None),
    "prompt and completion, as text": ({"prompt": "The sky is", "completion": " blue."}, None),
    "Alpaca": (
        {"instruction": "Translate.", "input": "Bonjour", "output": "Hello"},
        {"messages": turns("Translate.\n\nBonjour", "Hello")},
    ),
    "pairs, as chat": ({"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:]}, None),
    "pairs, as text": ({"prompt": "The sky is", "chosen": " blue.", "rejected": " red."}, None),
}
"""The second of each is the same example for TRL, where it does not read the first."""


def tokenizer_with(name: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer.add_tokens(re.findall(r"<\|\w+\|>", tokenizer.chat_template), special_tokens=True)
    tokenizer.eos_token = TEMPLATES.get(name, tokenizer.eos_token)
    return tokenizer


def ours(tokenizer: Any, example: dict[str, Any]) -> list[Tokens]:
    sides = read_pair(example) if has_pair(example) else [read_answered(example)]
    encoded = map(ChatEncoder(tokenizer).encode, sides)
    return [(each.tokens.tolist(), each.is_scored.tolist()) for each in encoded]


def theirs(tokenizer: Any, example: dict[str, Any], scratch: str) -> Iterator[Tokens]:
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), intermediate_size=8, **sizes)
    model = transformers.LlamaForCausalLM(config)
    given = {"processing_class": tokenizer, "train_dataset": datasets.Dataset.from_list([example])}
    options = {"output_dir": scratch, "use_cpu": True, "bf16": False}
    if has_pair(example):
        trainer = trl.DPOTrainer(model, type(model)(config), trl.DPOConfig(**options), **given)
        batch = trainer.data_collator([trainer.train_dataset[0]])
        batch["labels"] = batch["input_ids"].where(batch["completion_mask"] == 1, -100)
    else:
        settings = trl.SFTConfig(assistant_only_loss="messages" in example, **options)
        trainer = trl.SFTTrainer(model, settings, **given)
        batch = trainer.data_collator([trainer.train_dataset[0]])
    for number, tokens in enumerate(batch["input_ids"]):
        length = int(batch["attention_mask"][number].sum())
        yield tokens[:length].tolist(), (batch["labels"][number, :length] != -100).tolist()


def difference(tokenizer: Any, own: Tokens, other: Tokens) -> str:
    if own[0] != other[0]:
        return f"other tokens: {tokenizer.decode(own[0])!r} and {tokenizer.decode(other[0])!r}"
    tokens, here, there = np.array(own[0]), np.array(own[1]), np.array(other[1])
    only = {"Tensorbid": tokens[here & ~there], "TRL": tokens[there & ~here]}
    found = [f"only {who} scores {tokenizer.decode(x)!r}" for who, x in only.items() if len(x)]
    return f"the same tokens, and {' and '.join(found) or 'the same are scored'}"


def main() -> None:
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    for name in sys.argv[1:] or TEMPLATES:
        for kind, (example, converted) in FORMATS.items():
            try:
                own = ours(tokenizer := tokenizer_with(name), example)
            except DataError as error:
                print(f"{name}, {kind}: refused. {error}")
                continue
            with tempfile.TemporaryDirectory() as scratch:
                pairs = zip(own, theirs(tokenizer, converted or example, scratch), strict=True)
                found = {difference(tokenizer, *pair) for pair in pairs}
            print(f"{name}, {kind}: {'; '.join(found)}", flush=True)


if __name__ == "__main__":
    main()
