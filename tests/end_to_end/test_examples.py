"""Small versions of the examples, on the market and then scored without Tensorbid."""

import json
import runpy
import shutil
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import tomli_w
import torch

from node.poster.output.verify import verify_output
from tests.commands import ROOT
from tests.pretrained import CHATML, END, save_pretrained

pytestmark = pytest.mark.slow


def run_script(path, *arguments):
    assert "tensorbid" not in path.read_text().lower()
    with patch.object(sys, "argv", [str(path), *map(str, arguments)]), torch.enable_grad():
        runpy.run_path(str(path), run_name="__main__")


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copy") / "examples"
    shutil.copytree(ROOT / "examples", folder, ignore=shutil.ignore_patterns("data", "out"))
    run_script(folder / "data.py", 0.05)
    return folder


@pytest.mark.parametrize(
    ("example", "pretrained", "train"),
    [
        ("penguins/species.toml", None, {}),
        ("penguins/mass.toml", None, {}),
        ("resnet/job.toml", None, {"batch_size": 4, "lr": 0.002}),
        ("lstm/job.toml", None, {"batch_size": 4}),
        ("distilbert/job.toml", "distilbert", {"lr": 0.01, "batch_size": 32}),
        ("lora/job.toml", "gpt2", {"lr": 0.01}),
        ("chat/job.toml", "llama", {"lr": 0.01}),
        ("preference/job.toml", "llama", {"lr": 0.01}),
        ("seq2seq/job.toml", "t5", {"lr": 0.01}),
        ("token-classification/job.toml", "distilbert", {"lr": 0.01}),
    ],
)
def test_an_example_learns_and_scores_the_same_alone(
    market, examples, tmp_path, capsys, example, pretrained, train
):
    path = examples / example
    job = tomllib.loads(path.read_text())
    job["train"].pop("epochs", None)
    job["train"] |= {"steps": 12, "round_steps": 4, "balance": False, **train}
    if pretrained:
        template = CHATML.replace("<|im_end|>", END) if pretrained == "llama" else None
        job["model"]["huggingface"] = save_pretrained(pretrained, tmp_path / "base", None, template)
    path.write_text(tomli_w.dumps(job))
    shutil.rmtree(path.with_name("out"), ignore_errors=True)

    folder = market.file(path)
    summary = market.run(folder)
    assert summary.state == "done"
    assert all(miner.audited and not miner.slashed for miner in summary.miners)
    assert summary.paid + summary.fees <= folder.record().max_cost
    assert summary.metrics["loss"] < folder.progress().curve[0].metrics["loss"]

    out = Path(summary.model).parent
    assert verify_output(out).rounds == 3
    capsys.readouterr()
    run_script(path.with_name("score.py"), out)
    alone = json.loads(capsys.readouterr().out)
    assert alone == pytest.approx({key: summary.metrics[key] for key in alone}, rel=1e-4)
