"""Two stages on loopback, with audits on, against one process: `python -m benchmarks.stages`.

Each miner computes on one thread, and so does the process that they are compared with. That one
runs before the testnet is up and again after it is down, and its faster run counts.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from node.heap import finish_loading, start_loading
from node.home import Home
from node.testnet.genesis import Size
from node.testnet.testnet import Testnet
from tensorbid.distributed import DistributedModel

GENERATING = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Tell me a long story about a lighthouse keeper."
TOKENS = 128
TEXT = Path(__file__).parent.parent / "docs"
BYTE_GPT = {"vocab_size": 256, "n_positions": 512, "n_embd": 256, "n_layer": 12, "n_head": 4}
BYTE_GPT |= {"bos_token_id": 0, "eos_token_id": 0}
ROWS, LENGTH, MICRO_BATCHES = 4, 512, 4

Work = Callable[[], object]


def time_work(work: Work, rounds: int) -> float:
    """The seconds that one round takes, on average, after a first that is not counted."""
    work()
    start = time.perf_counter()
    for _ in range(rounds):
        work()
    return (time.perf_counter() - start) / rounds


@contextmanager
def open_testnet() -> Iterator[Testnet]:
    with tempfile.TemporaryDirectory() as scratch:
        testnet = Testnet(Home(Path(scratch)), Home.default())
        try:
            testnet.up(Size(miners=2))
            yield testnet
        finally:
            testnet.down()


def processor_seconds(testnet: Testnet) -> dict[str, float]:
    found = {"caller": sum(psutil.Process().cpu_times()[:2])}
    for member in testnet.files.read().members:
        node = member.process and member.process.find()
        assert node is not None
        for name, processes in (("nodes", [node]), ("workers", node.children())):
            key = f"{member.role} {name}"
            found[key] = found.get(key, 0) + sum(sum(p.cpu_times()[:2]) for p in processes)
    return found


def compare(
    local: Any, source: Any, make: Callable[[Any], Work], rounds: int, **options: Any
) -> None:
    """A lease's first tasks are replayed far more often than 5%, so its start is shown apart."""
    time_alone, early = partial(time_work, make(local), max(1, rounds // 12)), rounds // 3
    alone = time_alone()
    with open_testnet() as testnet:
        home = testnet.home.root
        with DistributedModel(source, stages=2, budget="1000", home=home, **options) as model:
            work, marks = make(model), []
            for _ in range(rounds):
                marks.append((time.perf_counter(), processor_seconds(testnet)))
                work()
            end, after = time.perf_counter(), processor_seconds(testnet)
        assert model.summary is not None
        assert not model.false_calls
    alone, (start, before), miners = min(alone, time_alone()), marks[early], model.summary.miners
    print(f"  one process: {alone:.2f} s a round")
    for first in (0, early):
        staged = (end - marks[first][0]) / (rounds - first)
        print(f"  stages, rounds {first + 1} to {rounds}: {staged:.2f} s, {alone / staged:.2f}x")
    shares = (f"{name} {(after[name] - before[name]) / (end - start):.2f}" for name in after)
    print(f"  cores in use in those: {', '.join(shares)}")
    print(f"  {sum(m.audited for m in miners)} of {sum(m.tasks for m in miners)} tasks replayed")


def measure_generation(name: str, rounds: int) -> None:
    def make(model: Any) -> Work:
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        return lambda: outputs.add(
            tuple(model.generate(prompt, do_sample=False, **lengths)[0].tolist())
        )

    outputs: set[tuple[int, ...]] = set()
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    local = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    print(f"generating {rounds} x {TOKENS} tokens with {name}")
    compare(local, name, make, rounds)
    assert len(outputs) == 1, "the stages gave other tokens"


def measure_training(name: str | None, rounds: int) -> None:
    def make(model: Any) -> Work:
        def step() -> None:
            starts = torch.randint(len(text) - LENGTH, (ROWS, 1), generator=generator)
            batch = text[starts + torch.arange(LENGTH)]
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()

        generator = torch.Generator().manual_seed(0)
        if isinstance(model, DistributedModel):
            optimizer: torch.optim.Optimizer = model.create_optimizer(torch.optim.AdamW, lr=3e-4)
        else:
            optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-4, fused=True)
        return step

    text = torch.tensor(list(b"".join(page.read_bytes() for page in sorted(TEXT.glob("*.md")))))
    torch.manual_seed(0)
    models = transformers.AutoModelForCausalLM
    config = transformers.GPT2Config(**BYTE_GPT, tie_word_embeddings=False)
    local = models.from_pretrained(name) if name else models.from_config(config)
    what = name or f"a byte-level GPT-2 of {local.num_parameters() / 1e6:.1f}M parameters"
    print(f"training {what}: {rounds} steps of {ROWS} x {LENGTH} tokens")
    options = {"training": True, "micro_batches": MICRO_BATCHES}
    compare(local, name or copy.deepcopy(local), make, rounds, **options)


def main() -> None:
    start_loading()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["generation", "training"])
    parser.add_argument("--model", help="a Hugging Face name, in place of the usual model")
    parser.add_argument("--rounds", type=int)
    given = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    finish_loading()
    if given.only != "training":
        measure_generation(given.model or GENERATING, given.rounds or 6)
    if given.only != "generation":
        measure_training(given.model, given.rounds or 45)


if __name__ == "__main__":
    main()
