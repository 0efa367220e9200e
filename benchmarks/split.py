"""Whether a split model computes as on one machine: `python -m benchmarks.split`."""

import argparse
import copy
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import tomli_w
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from node.system.home import Home
from node.testnet.genesis import TIMING, Size
from node.testnet.testnet import Testnet
from tensorbid.distributed import DistributedModel

TRAINED, GENERATING = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent.parent / "LICENSE"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
STEPS, ROWS, LENGTH, TOKENS = 20, 2, 24, 48
OFFERED = 512 << 20

Pass = Callable[[nn.Module, int], tuple[Tensor, Tensor]]
"""A step's output and loss."""


class Skip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(32, 128)
        self.middle = nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.Linear(128, 128))
        self.last = nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        early = self.first(x).tanh()
        return self.last(torch.cat([early, self.middle(early)], -1))


@contextmanager
def open_testnet(miners: int, memory: int | None = None) -> Iterator[Testnet]:
    with tempfile.TemporaryDirectory() as scratch:
        testnet = Testnet(Home(Path(scratch)), Home.default())
        try:
            testnet.start_chain(Size(miners=miners), TIMING)
            for member in testnet.files.read().members:
                if memory and member.role == "miner":
                    path = testnet.files.config(member.name)
                    config = tomllib.loads(path.read_text())
                    config["limits"]["memory"] = memory
                    path.write_text(tomli_w.dumps(config))
            testnet.up()
            yield testnet
        finally:
            testnet.down()


def train(model: Any, optimizer: torch.optim.Optimizer, run: Pass) -> dict[str, list[Tensor]]:
    for step in range(STEPS):
        optimizer.zero_grad()
        output, loss = run(model, step)
        loss.backward()
        optimizer.step()
    state, named = model.state_dict(), list(model.named_parameters())
    return {
        "outputs": [output.detach()],
        "gradients": [parameter.grad.clone() for _, parameter in named],
        "weights": [state[name] for name, _ in named],
    }


def distance(found: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    apart = torch.stack([(ours - theirs).norm() for ours, theirs in pairs]).norm()
    return float(apart / torch.stack([each.norm() for each in expected]).norm())


def compare(name: str, local: nn.Module, source: Any, run: Pass, lr: float, home: Path) -> None:
    first = [parameter.detach().clone() for parameter in local.parameters()]
    expected = train(local, torch.optim.AdamW(local.parameters(), lr=lr), run)
    moved = distance(first, expected["weights"])
    print(f"{name}: {STEPS} AdamW steps moved the weights by {moved:.1e} of their norm", flush=True)
    for stages in (2, 3):
        options = {"stages": stages, "micro_batches": 2, "budget": "1000", "home": home}
        with DistributedModel(source, training=True, **options) as model:
            found = train(model.train(local.training), model.create_optimizer(lr=lr), run)
        apart = ", ".join(f"{key} {distance(found[key], expected[key]):.1e}" for key in found)
        print(f"  {stages} stages, relative distance: {apart}; {settled(model)}", flush=True)


def settled(model: DistributedModel) -> str:
    assert model.summary is not None
    assert not model.false_calls
    miners = model.summary.miners
    audited, tasks = sum(each.audited for each in miners), sum(each.tasks for each in miners)
    paid = sum(each.earned > 0 for each in miners)
    return f"{audited} of {tasks} tasks replayed, {paid} miners paid"


def measure_training() -> None:
    def classify(model: nn.Module, step: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(16, 32, generator=torch.Generator().manual_seed(step))
        return (output := model(x)), functional.cross_entropy(output, x[:, :10].argmax(1))

    def predict(model: nn.Module, step: int) -> tuple[Tensor, Tensor]:
        output = model(batches[step], labels=batches[step])
        return output.logits, output.loss

    text = " ".join(TEXT.read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(TRAINED)(text, verbose=False).input_ids
    batches = torch.tensor(ids[: STEPS * ROWS * LENGTH]).view(STEPS, ROWS, LENGTH)
    torch.manual_seed(0)
    with open_testnet(miners=3) as testnet:
        skip = Skip()
        compare("skip connection", skip, copy.deepcopy(skip), classify, 1e-3, testnet.home.root)
        # In eval mode, since dropout draws other numbers on the stages.
        local = transformers.AutoModelForCausalLM.from_pretrained(TRAINED, dtype=torch.float32)
        compare(TRAINED, local, TRAINED, predict, 5e-5, testnet.home.root)


def measure_generation() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(GENERATING)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    options = {"do_sample": False, "max_new_tokens": TOKENS}
    with open_testnet(miners=5, memory=OFFERED) as testnet:
        before = psutil.Process().memory_info().rss
        with DistributedModel(GENERATING, budget="100", home=testnet.home.root) as model:
            found = model.generate(**prompt, **options)
            grown = psutil.Process().memory_info().rss - before
    size = sum(parameter.nbytes for parameter in model.parameters())
    local = transformers.AutoModelForCausalLM.from_pretrained(GENERATING, dtype=torch.float32)
    is_same = torch.equal(found, local.generate(**prompt, **options))
    new = found[0, prompt["input_ids"].shape[1] :]
    print(
        f"{GENERATING}: {size:,} bytes of weights on {len(set(model.placement.values()))} stages, "
        f"whose miners offer {OFFERED:,} each. The caller grew by {grown >> 20} MiB.\n"
        f"  {len(new)} greedy tokens, {'the same as' if is_same else 'UNLIKE'} local ones; "
        f"{settled(model)}\n  {tokenizer.decode(new)!r}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["generation", "training"])
    only = parser.parse_args().only
    torch.set_num_threads(1)
    if only != "training":
        measure_generation()
    if only != "generation":
        measure_training()


if __name__ == "__main__":
    main()
