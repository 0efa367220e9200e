"""What a poster is told about a paid job's model, and what the output folder then gives."""

import csv
from contextlib import chdir

import peft
import pytest
import tomli_w
import transformers

from market.base.errors import TensorbidError
from node.poster.output.verify import verify_output
from node.testnet.demo import JOB_FILE
from tensorbid import Client
from tests.pretrained import save_pretrained

pytestmark = pytest.mark.slow


def job_file(folder, **tables):
    (folder / "job.toml").write_text(tomli_w.dumps(tables | {"pay": {"budget": "100"}}))
    return folder / "job.toml"


def test_a_model_that_learnt_nothing_is_called_so_by_the_command_and_in_python(market, tmp_path):
    data = {"path": str(JOB_FILE.with_name("digits.csv")), "label": "digit"}
    train = {"lr": 100, "steps": 60, "batch_size": 4, "balance": False}
    folder = market.file(job_file(tmp_path, model={"name": "mlp"}, data=data, train=train))
    summary = market.run(folder)
    assert (summary.state, summary.metrics["accuracy"] < 0.2) == ("done", True)

    shown = market.terminal.run("job", "status", summary.job)
    assert "no better than at the start" in " ".join(shown.stderr.split())
    beside = "accuracy {accuracy:.1%} (baseline {majority:.1%})".format(**summary.metrics)
    assert beside in shown.stdout
    (warning,) = Client(home=market.home.root).job(summary.job).result().warnings
    assert "no better than at the start" in warning
    with (tmp_path / "out" / "curve.csv").open() as file:
        start = next(csv.DictReader(file))
    assert (start["round"], float(start["majority"])) == ("0", summary.metrics["majority"])


def test_adapters_with_a_base_of_their_own_load_and_match_their_record(market, tmp_path):
    rows = [("key", "login"), ("paid", "billing"), ("box", "delivery")]
    (tmp_path / "a.csv").write_text("body,kind\n" + "".join(f"{a},{b}\n" for a, b in rows * 4))
    model = {"huggingface": save_pretrained("llama", tmp_path / "llama"), "lora": {}}
    data = {"path": "a.csv", "eval": "a.csv", "text": "body", "label": "kind"}
    train = {"lr": 0.02, "steps": 20, "batch_size": 3, "balance": False}
    summary = market.run(market.file(job_file(tmp_path, model=model, data=data, train=train)))
    assert (summary.metrics["accuracy"], summary.warnings) == (1, ())

    out = tmp_path / "out"
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(out)
    classify = transformers.pipeline("text-classification", adapted, tokenizer=str(out))
    assert [(text, classify(text)[0]["label"]) for text, _ in rows] == rows
    card = (out / "README.md").read_text()
    assert (str(tmp_path) in card, "billing" in card) == (False, False)
    with chdir(out):
        exec(card.split("```")[1].removeprefix("python"), loaded := {})
    assert type(loaded["model"]) is type(adapted)
    (out / "README.md").write_text("Mine.")
    assert verify_output(out).job == summary.job
    (out / "base" / "config.json").write_text("{}")
    with pytest.raises(TensorbidError, match=r"config\.json has been changed"):
        verify_output(out)


def test_submit_shows_what_the_job_will_learn_and_cost_before_it_asks(market, tmp_path):
    rows = "".join(f"{1000 + n},{20 + n % 7},{'no' if n % 9 else 'yes'}\n" for n in range(90))
    (tmp_path / "a.csv").write_text("customer_id,age,left\n" + rows)
    flags = ("--model", "mlp", "--data", tmp_path / "a.csv", "--label", "left", "--steps", 20)
    jobs = market.terminal.json("job", "list")
    shown = market.terminal.run("job", "submit", *flags, typed="n\n", code=1).stderr
    before, after = " ".join(shown.split()).split(" Escrow ")
    assert (
        "task classification classes 2: 'no', 'yes' features 1: 'age' "
        "left out 'customer_id' (a unique id) held out 18 examples, for scoring "
        "example input age: 20 example label yes The job costs at most"
    ) in before
    assert "Nothing was escrowed." in after
    assert len(market.terminal.json("job", "list")) == len(jobs)
