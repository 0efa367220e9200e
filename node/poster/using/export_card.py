"""Turn the model card of LoRA adapters into that of the model that they were merged into."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from node.poster.models.hub import quietly
from node.poster.usercode import user_errors

_ADAPTER_TAGS = ("peft", "lora", "adapter", "base_model:adapter:")
_NOTE = (
    "> The LoRA adapters that this card describes are merged into the weights here, so this "
    "folder opens with `transformers` alone."
)


def plain_card(path: Path) -> str:
    with user_errors(f"Reading {path}", "Correct its front matter, or remove it."), quietly():
        card: Any = ModelCard(path.read_text(encoding="utf-8-sig"))
        card.data.library_name = "transformers"
        tags = [tag for tag in card.data.tags or () if not tag.lower().startswith(_ADAPTER_TAGS)]
        card.data.tags = tags or None
        if card.data.get("base_model_relation") == "adapter":
            card.data["base_model_relation"] = "finetune"
        card.text = f"\n{_NOTE}\n\n{card.text.lstrip()}"
        return str(card.content)
