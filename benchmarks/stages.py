"""Two stages on loopback, with their audits, against one process: `python -m benchmarks.stages`.

The process that they are compared with computes in float32, on one thread. The two take turns, so
that the machine's drift falls on both. The testnet's workers are suspended in that process's
turns, so every replay runs in the stages' time.
"""

import argparse
import copy
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import psutil
import torch
import transformers

from node.system.heap import finish_loading, start_loading
from node.system.home import Home
from node.testnet.genesis import Size
from node.testnet.testnet import Testnet
from tensorbid.distributed import DistributedModel

COVERAGE = 0.05
STAKE = "50000"
"""At this coverage, the bond of a stage that trains is reckoned on its whole lease."""
GENERATING = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Tell me a long story about a lighthouse keeper."
TOKENS = 128
TEXT = Path(__file__).parent.parent / "docs"
BYTE_GPT = {"vocab_size": 256, "n_positions": 512, "n_embd": 256, "n_layer": 12, "n_head": 4}
BYTE_GPT |= {"bos_token_id": 0, "eos_token_id": 0}
ROWS, LENGTH, MICRO_BATCHES = 4, 512, 4
STEPS_A_TURN = 5

Work = Callable[[], object]


def timed(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def open_testnet() -> Iterator[Testnet]:
    with tempfile.TemporaryDirectory() as scratch:
        testnet = Testnet(Home(Path(scratch)), Home.default())
        try:
            with patch.multiple("node.testnet.genesis", FAUCET_TOKENS=STAKE, STAKE_TOKENS=STAKE):
                testnet.up(Size(miners=2))
            yield testnet
        finally:
            testnet.down()


def nodes_of(testnet: Testnet) -> Iterator[tuple[str, psutil.Process]]:
    for member in testnet.files.read().members:
        node = member.process and member.process.find()
        assert node is not None
        yield member.role, node


def processor_seconds(testnet: Testnet) -> Counter[str]:
    found = Counter({"caller": sum(psutil.Process().cpu_times()[:2])})
    for role, node in nodes_of(testnet):
        for name, processes in (("nodes", [node]), ("workers", node.children())):
            found[f"{role} {name}"] += sum(sum(p.cpu_times()[:2]) for p in processes)
    return found


@contextmanager
def workers_suspended(testnet: Testnet) -> Iterator[None]:
    with ExitStack() as resumptions:
        for worker in (child for _, node in nodes_of(testnet) for child in node.children()):
            worker.suspend()
            resumptions.callback(worker.resume)
        yield


def compare(
    local: Any, source: Any, make: Callable[[Any], Work], turns: int, rounds: int, **options: Any
) -> None:
    """In each turn the stages do `rounds` rounds, and one process does one.

    A lease's first tasks load the weights and plan the programs, so its start is shown apart.
    """
    alone, staged, used, early = list[float](), list[float](), Counter[str](), turns // 3
    (work_alone := make(local))()
    with open_testnet() as testnet:
        options |= {"home": testnet.home.root}
        with DistributedModel(source, stages=2, budget="1000", **options) as model:
            work = make(model)
            for turn in range(turns):
                before = processor_seconds(testnet)
                staged.append(mean(timed(work) for _ in range(rounds)))
                if turn == early:
                    start = before
                if turn >= early:
                    used += processor_seconds(testnet) - before
                with workers_suspended(testnet):
                    alone.append(timed(work_alone))
        # The last tasks are replayed only as the job ends.
        to_the_end = processor_seconds(testnet) - start
    assert model.summary is not None
    assert not model.false_calls
    print(
        "  each turn:",
        *(f"{ours:.1f}/{theirs:.1f}" for ours, theirs in zip(staged, alone, strict=True)),
    )
    for first in (0, early):
        ours, theirs = mean(staged[first:]), mean(alone[first:])
        print(
            f"  rounds {first * rounds + 1} to {turns * rounds}: {ours:.2f} s on stages, "
            f"{theirs:.2f} s in one process, {theirs / ours:.2f}x"
        )
    seconds, miners = rounds * sum(staged[early:]), model.summary.miners
    print("  cores in use in those:", ", ".join(f"{n} {s / seconds:.2f}" for n, s in used.items()))
    share = to_the_end["verifier workers"] / to_the_end["miner workers"]
    print(f"  from then to the job's end, the verifier's worker took {share:.2f} of the miners'")
    print(f"  {sum(m.audited for m in miners)} of {sum(m.tasks for m in miners)} tasks replayed")


def measure_generation(name: str, turns: int) -> None:
    def make(model: Any) -> Work:
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        return lambda: outputs[model is local].add(
            tuple(model.generate(prompt, do_sample=False, **lengths)[0].tolist())
        )

    outputs: dict[bool, set[tuple[int, ...]]] = {True: set(), False: set()}
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    local = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    print(f"generating {turns} x {TOKENS} tokens with {name}")
    compare(local, name, make, turns, 1)
    assert len(outputs[False]) == 1, "the stages gave other tokens from one turn to the next"
    print(
        f"  their tokens were {'like' if outputs[False] == outputs[True] else 'UNLIKE'} float32's"
    )


def measure_training(name: str | None, turns: int) -> None:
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
    print(f"training {what}: {turns * STEPS_A_TURN} steps of {ROWS} x {LENGTH} tokens")
    options = {"training": True, "micro_batches": MICRO_BATCHES, "coverage": COVERAGE}
    compare(local, name or copy.deepcopy(local), make, turns, STEPS_A_TURN, **options)


def main() -> None:
    start_loading()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["generation", "training"])
    parser.add_argument("--model", help="a Hugging Face name, in place of the usual model")
    parser.add_argument("--turns", type=int)
    given = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    finish_loading()
    if given.only != "training":
        measure_generation(given.model or GENERATING, given.turns or 9)
    if given.only != "generation":
        measure_training(given.model, given.turns or 18)


if __name__ == "__main__":
    main()
