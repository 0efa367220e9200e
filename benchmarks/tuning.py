"""Instruction tuning and DPO on a testnet, beside TRL's trainers on the same samples.

    python -m benchmarks.tuning [--shards 1] [verses chat preference]

`chat` and `preference` are the examples, whose answers are a book's name. `verses` has free
answers, in chats of one to three turns.

TRL starts from the job's own first adapters. Each of its steps has the examples that all shards
have in that step, padded and not packed. Its model is then scored in eager PyTorch on the
tokens that the job scores.
"""

import argparse
import json
import tomllib
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import tomli_w
import transformers
import trl
from torch.utils.data import DataLoader

from benchmarks.end_to_end import ROOT, tensorbid, two_miners
from benchmarks.plain import Plain, load_job
from node.poster.models.tuning.tasks import IDS, POSITIONS, TASKS

LEARNING_RATES = {"verses": 5e-4, "chat": 5e-4, "preference": 2e-4}


def write_verses(part: str, folder: Path) -> str:
    """Write chats in which the assistant is given half of a verse, and finishes it."""
    verses = iter((ROOT / f"examples/data/bible-{part}.txt").read_text().splitlines()[:3000])
    lines = []
    while chosen := list(islice(verses, 1 + len(lines) % 3)):
        messages = []
        for words in map(str.split, chosen):
            half = len(words) // 2
            messages.append({"role": "user", "content": f"Go on: {' '.join(words[:half])}"})
            messages.append({"role": "assistant", "content": " ".join(words[half:])})
        lines.append(json.dumps({"messages": messages}))
    (path := folder / f"verses-{part}.jsonl").write_text("\n".join(lines))
    return str(path)


def write_job(task: str, shards: int, folder: Path) -> Path:
    example = ROOT / "examples" / task.replace("verses", "chat")
    job = tomllib.loads((example / "job.toml").read_text())
    job["data"] = {key: str(example / path) for key, path in job["data"].items()}
    if task == "verses":
        job["data"] = {"path": write_verses("train", folder), "eval": write_verses("test", folder)}
        job["train"] |= {"steps": 20, "batch_size": 3}
    job["train"] |= {"shards": shards, "balance": False, "keep": "last", "lr": LEARNING_RATES[task]}
    (path := folder / f"{task}.toml").write_text(tomli_w.dumps(job))
    return path


def examples_of_steps(task: str, plain: Plain, tokenizer: Any, examples: Any) -> list[list[int]]:
    """Unpack each step's rows, and find their examples by the tokens of the first sequence."""
    encode = TASKS[task](tokenizer, 8192, plain.objective).encode
    numbers = {encode(each)[0][:, 0].tobytes(): number for number, each in enumerate(examples)}
    steps = []
    for batch in plain.batches(range(plain.train.shards)):
        tokens, starts = batch[IDS].astype(np.int32).ravel(), np.flatnonzero(batch[POSITIONS] == 0)
        sequences = [each for each in np.split(tokens, starts) if len(each) > 1]
        steps.append([numbers[each.tobytes()] for each in sequences[:: 1 + (task == "preference")]])
    return steps


def local_loss(task: str, path: Path) -> tuple[float, float]:
    """Return TRL's held-out loss before and after it trains."""
    plain = Plain(job := load_job(str(path)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model.huggingface)
    trained = datasets.Dataset.from_list(
        list(map(json.loads, job.data.path.read_text().splitlines()))
    )
    steps = examples_of_steps(task, plain, tokenizer, trained)
    options = {
        "output_dir": str(path.with_suffix(".trl")),
        "max_steps": len(steps),
        "learning_rate": job.train.lr,
        "warmup_steps": len(steps) // 20,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    module = plain.objective.model
    given = {"processing_class": tokenizer, "train_dataset": trained}
    if task == "chat":
        trainer = trl.SFTTrainer(
            module, trl.SFTConfig(assistant_only_loss=True, **options), **given
        )
    else:
        settings = trl.DPOConfig(beta=job.train.beta, **options)
        trainer = trl.DPOTrainer(module.policy, args=settings, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    loader = DataLoader(
        trainer.train_dataset, batch_sampler=steps, collate_fn=trainer.data_collator
    )
    trainer.get_train_dataloader = lambda: loader
    first = plain.loss()
    trainer.train()
    return first, plain.loss()


def measure(task: str, shards: int, folder: Path) -> None:
    path = write_job(task, shards, folder)
    first, local = local_loss(task.replace("verses", "chat"), path)
    print(json.dumps({"task": task, "first_loss": first, "trl": local}), flush=True)
    real = tensorbid("job", "check", path)["real_tokens"]
    job = tensorbid("job", "submit", path, "--yes", "--out", folder / task)
    facts = {"real_tokens": real, **job["metrics"], "of_trl": job["metrics"]["loss"] / local}
    print(json.dumps({"task": task, **facts}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(LEARNING_RATES))
    parser.add_argument("--shards", type=int, default=2)
    given = parser.parse_args()
    datasets.disable_progress_bars()
    with two_miners() as folder:
        for task in given.tasks:
            measure(task, given.shards, folder)


if __name__ == "__main__":
    main()
