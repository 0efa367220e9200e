"""These tests start jobs from a template, or from flags alone."""

import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from cli.job import app as job_app
from cli.job.drafting import takes_job
from cli.job.starting import Template, new
from cli.output import console
from market.base.errors import InputError
from market.settings.request import ANY_BUDGET, Request, reword


def request_of(*arguments):
    app, requests = typer.Typer(), []

    @app.command()
    @takes_job
    def command(request):
        requests.append(request)

    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return requests[0]


def test_flags_make_the_same_job_as_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(
        '[model]\nhuggingface = "owner/name"\nlora = { rank = 4 }\nloss = "m.py:loss"\n'
        '[data]\npath = "a.csv"\neval = "b.csv"\nlabel = "1"\ntext = "body"\n'
        'ignore = ["a,b", "c"]\ncategories = "d"\n'
        '[train]\nepochs = 1.5\nshards = 3\nbatch_size = 8\nlr = 1e-4\n[pay]\nbudget = "2.5"\n'
        'max_price = "0.1"\n[audit]\ninexact = true\ncoverage = 0.5\n'
    )
    flags = (
        "--model owner/name --lora 4 --loss m.py:loss --data a.csv --eval b.csv --label 1 "
        "--text body --epochs 1.5 --shards 3 --batch-size 8 --lr 1e-4 --budget 2.5 "
        "--ignore a,b --ignore c --categories d --max-price 0.1 --inexact --coverage 0.5"
    )
    assert request_of(*flags.split()) == Request(request_of(".").job, "a", tmp_path)


def test_every_pattern_of_inputs_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("c,d.txt").touch()
    request = request_of("--wasm", "a.wasm", "--inputs", "a/*,b", "--inputs", "c,d.*")
    assert request.job.task.inputs == tuple(tmp_path / name for name in ("a/*", "b", "c,d.*"))


def test_a_model_is_a_built_in_or_a_function_and_the_budget_may_wait_for_the_quote():
    job = request_of("--model", "resnet20", "--data", "images").job
    assert (job.model.name, job.pay.budget) == ("resnet20", ANY_BUDGET)
    job = request_of("--model", "net.py:build", "--data", "images").job
    assert job.model.factory == f"{Path.cwd()}/net.py:build"


def test_flags_make_a_batch_job():
    flags = ["--wasm", "count.wasm", "--inputs", "in/*", "--shards", "3", "--memory", "1GiB"]
    request = request_of(*flags)
    assert (request.name, request.job.task.inputs) == ("count", (Path.cwd() / "in/*",))
    assert (request.job.task.shards, request.job.task.memory) == (3, 1 << 30)
    with pytest.raises(InputError, match="--lr is for training"):
        request_of(*flags, "--lr", "1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "--steps is '0', but"),
        ("--batch-size many", "--batch-size is 'many', but"),
        ("--steps 5 --epochs 1", "give either --steps or --epochs"),
        ("--lora 8", "--lora is for a huggingface model"),
        ("--budget 1,5", "--budget: '1,5' is not an amount"),
        ("--loss hinge", "--loss: 'hinge' is unknown"),
        ("--model net.py", "--model: 'net.py' should name a file and a function"),
        ("--text instruction --text output", "--text takes one value, and is given 2 times"),
        ("--steps 5 --steps 6", "--steps takes one value"),
        ("--encoding ansi", "--encoding: 'ansi' is not an encoding"),
        ("--encoding hex", "--encoding: 'hex' is not an encoding"),
        ("job.toml", "--model is for a job with no file"),
    ],
)
def test_an_error_names_the_flag(flags, message):
    model = () if "--model" in flags else ("--model", "mlp")
    with pytest.raises(InputError, match=message):
        request_of(*model, "--data", "a.csv", *flags.split())


def test_rewording_leaves_paths_and_longer_keys_alone():
    names = {"data.text": "--text", "train.lr": "--lr"}
    assert (
        reword("/a/data.text: lower [train] lr or train.lr_floor. Set data.text.", names)
        == "/a/data.text: lower --lr or train.lr_floor. Set --text."
    )


def test_a_reworded_setting_can_be_typed():
    message = 'Set [model] loss = "mse".'
    assert reword(message, {"model.loss": "--loss"}) == 'Set --loss "mse".'
    assert reword(message, {"model.loss": "loss"}) == 'Set loss="mse".'
    wording = request_of("--model", "mlp", "--data", "a.csv").wording
    advice = "Raise pay.max_price, or set audit.inexact = true."
    assert reword(advice, wording) == "Raise --max-price, or set --inexact."


@pytest.mark.parametrize("template", sorted({*Template} - {"images", "wasm", "container"}))
def test_a_template_is_a_valid_job_with_its_data(tmp_path, capsys, template):
    new(template, tmp_path / "job", as_json=True)
    written = json.loads(capsys.readouterr().out)
    assert written["files"] == sorted(path.name for path in (tmp_path / "job").iterdir())
    assert Request.load(Path(written["job"])).job.data.path.stat().st_size > 10_000


def test_a_template_overwrites_nothing(tmp_path):
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(InputError, match=r"model\.py already exists"):
        new(Template.TABLE, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_a_templates_images_pass_check_and_a_fault_in_the_data_names_the_flag(tmp_path):
    def run(*arguments):
        runner = CliRunner(env={"TENSORBID_HOME": str(tmp_path / "home")})
        try:
            done = runner.invoke(job_app, [*map(str, arguments), "--json"], catch_exceptions=False)
        finally:
            # It would keep writing to the runner's streams.
            console.cache_clear()
        return json.loads(done.stdout)

    assert run("check", run("new", "images", tmp_path / "images")["job"])["examples"] == 500
    run("new", "table", tmp_path)
    with pytest.raises(InputError, match="with --label"):
        run("check", "--model", "mlp", "--data", tmp_path / "data.csv")


def test_a_job_in_a_file_goes_on_from_its_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new(Template.TABLE, Path("job"), as_json=True)
    job = request_of("job", "--from", "out/1", "--epochs", "2", "--lr", "0.5").job
    assert job.model.weights == tmp_path / "out/1"
    assert (job.train.epochs, job.train.lr) == (2, 0.5)
    assert (job.train.batch_size, job.data.path) == (32, tmp_path / "job/data.csv")
    with pytest.raises(InputError, match=r"Set \[train\] lr in the file"):
        request_of("job", "--lr", "0.5")
