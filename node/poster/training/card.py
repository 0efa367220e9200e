"""Write the model card of a Hugging Face output. It names no path and quotes none of the data."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from market.base.record import Digest
from market.compute.training.columns import LABEL
from market.compute.training.plan import Training
from node.poster.records.adapter_folder import CONFIG_FILE
from node.poster.records.folder import Score
from node.poster.records.metrics import paired
from node.poster.records.model_folder import DESCRIPTION_FILE

CARD_FILE = "README.md"
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_GENERATES = ("text-generation", "ForCausalLM")
_CLASSIFIES = ("text-classification", "ForSequenceClassification")
_KINDS = {
    "chat": _GENERATES,
    "preference": _GENERATES,
    "language-model": _GENERATES,
    "seq2seq": ("text-generation", "ForSeq2SeqLM"),
    "token-classification": ("token-classification", "ForTokenClassification"),
    "classification": _CLASSIFIES,
    "regression": _CLASSIFIES,
    "images": ("image-classification", "ForImageClassification"),
}
"""Each task has the hub's tag for it, and the ending of the class that loads its model."""


@dataclass(frozen=True)
class Outcome:
    """This holds the facts of a training job that its model card reports."""

    job: Digest
    training: Training
    rounds: int
    kept: int
    """The model is the checkpoint after this many of the `rounds` that were run."""
    curve: Sequence[Score]


def model_card(out: Path, files: Iterable[str], outcome: Outcome) -> bytes | None:
    """Return the card for these files in `out`, or None if they hold no Hugging Face model."""
    names = set(files)
    settings = _read(out, DESCRIPTION_FILE, names)
    if "huggingface" not in settings:
        return None
    adapters, task, base = _read(out, CONFIG_FILE, names), _task(settings), _base(settings)
    has_images = "preprocessor_config.json" in names and _KINDS.get(task) == _CLASSIFIES
    tag, ending = _KINDS.get("images" if has_images else task, (None, ""))
    front = {
        "base_model": base,
        "library_name": "peft" if adapters else "transformers",
        "pipeline_tag": tag,
        "tags": ["tensorbid", task, *["lora"] * bool(adapters)],
    }
    kind = "LoRA adapters for" if adapters else "A fine-tuned version of"
    lines = (
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in front.items() if value),
        "---\n",
        f"# {kind} {_escaped(base) if base else 'a local model'}\n",
        f"Trained with Tensorbid, as job `{outcome.job}`. `tensorbid job verify` checks that the "
        "weights follow from the miners' signed updates in `record/`.\n",
        *_loading(ending, has_adapters=bool(adapters), has_images=has_images),
        *_scores(outcome),
        "## Settings\n",
        *_table(("Setting", "Value"), _settings(outcome, task, adapters).items()),
    )
    return "\n".join(lines).encode()


def _read(out: Path, name: str, names: set[str]) -> dict[str, Any]:
    return dict(json.loads((out / name).read_bytes())) if name in names else {}


def _task(settings: Mapping[str, Any]) -> str:
    """Return the task, or infer it for a job of an earlier release, which names none."""
    labelled = "classification" if settings.get("classes") else "regression"
    return str(settings.get("task", labelled if LABEL in settings["columns"] else "language-model"))


def _base(settings: Mapping[str, Any]) -> str | None:
    """Return the base model's name on the hub, or None if the name is a local path."""
    name = str(settings["huggingface"])
    return name if settings.get("revision") and re.fullmatch(_HUB_NAME, name) else None


def _loading(ending: str, *, has_adapters: bool, has_images: bool) -> Iterable[str]:
    variable = "processor" if has_images else "tokenizer"
    reader, loader = "AutoImageProcessor" if has_images else "AutoTokenizer", f"AutoModel{ending}"
    imports = [f"from transformers import {loader}, {reader}"]
    if has_adapters:
        loader = "AutoPeftModel" if has_images else f"AutoPeftModel{ending}"
        imports = [f"from peft import {loader}", f"from transformers import {reader}"]
    yield from ("## Loading\n", "```python", *imports, "")
    yield 'folder = "."  # this folder, or its name on the hub'
    yield f"model = {loader}.from_pretrained(folder)"
    yield f"{variable} = {reader}.from_pretrained(folder)"
    yield "```\n"


def _scores(outcome: Outcome) -> Iterable[str]:
    for score in (each for each in outcome.curve if each.is_kept):
        rows = (
            (
                each.label,
                each.show(each.value),
                "" if (b := each.baseline) is None else each.show(b),
            )
            for each in paired(score.metrics)
        )
        yield "## Held-out scores\n"
        yield "A baseline is the score of a model that ignores its input.\n"
        yield from _table(("Metric", "This model", "Baseline"), rows)


def _settings(outcome: Outcome, task: str, adapters: Mapping[str, Any]) -> dict[str, object]:
    training, optimizer = outcome.training, outcome.training.optimizer
    run, kept = (training.rounds[count - 1].stop for count in (outcome.rounds, outcome.kept))
    lora = {"LoRA rank": adapters.get("r"), "LoRA alpha": adapters.get("lora_alpha")}
    return {
        "Task": task,
        "Steps": run if run == training.steps else f"{run} of the {training.steps} planned",
        "Checkpoint": f"after step {kept} (round {outcome.kept} of {outcome.rounds})",
        "Shards": training.shards,
        "Rows in a shard's step": training.step_rows,
        "Optimiser": optimizer.name,
        "Peak learning rate": f"{optimizer.lr:g}",
        "Schedule": f"{training.schedule.name}, {training.schedule.warmup_steps} steps of warm-up",
        "Weight decay": f"{optimizer.weight_decay:g}",
        "Trained parameters": f"{training.layout.parameters:,}",
        **(lora if adapters else {}),
        "Seed": training.seed,
    }


def _table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterable[str]:
    yield f"| {' | '.join(headings)} |"
    yield "|---" * len(headings) + "|"
    yield from (f"| {' | '.join(_escaped(str(cell)) for cell in row)} |" for row in rows)
    yield ""


def _escaped(text: str) -> str:
    """Keep text from becoming a link, a picture, HTML or another cell."""
    return re.sub(r"[\\`*_\[\]<>|&~$@:!]", r"\\\g<0>", text)
