"""An output folder predicts on new files as its job read and scored its own."""

import csv
import json
import random
import shutil

import numpy as np
import pytest
import transformers
from PIL import Image

from market.base.errors import InputError
from tests.commands import Terminal
from tests.predicting import predict
from tests.pretrained import save_pretrained

pytestmark = pytest.mark.slow
TRAIN = {"steps": 8, "batch_size": 8, "shards": 1, "balance": False}


def customer(number, draw):
    age, plan = draw.randrange(20, 70), draw.choice(["basic", "plus", "pro"])
    return {
        "customer_id": 500 + number,
        "age": "" if number % 7 == 0 else age,
        "plan": plan,
        "joined": f"2024-{draw.randrange(1, 13):02}-{draw.randrange(1, 29):02}",
        "spend": round(age * 1.5 + draw.random(), 2),
        "left": "" if number == 3 else "=yes" if age > 45 else "no",
    }


DRAW = random.Random(0)
ROWS = [customer(number, DRAW) for number in range(120)]


def write_table(path, rows, **options):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def churn(tmp_path_factory, settings_job):
    folder = tmp_path_factory.mktemp("churn")
    data = {"path": str(write_table(folder / "t.csv", ROWS)), "label": "left"}
    job = settings_job(folder, model={"name": "mlp"}, data=data, train=TRAIN)
    return folder / "out", folder / "t.csv", job.write_output(folder / "out")


def test_the_held_out_rows_give_the_jobs_own_score(churn):
    out, table, scores = churn
    rows, done = predict(out, table, held_out=True)
    assert done.metrics == pytest.approx(scores, rel=1e-3)
    assert {"f1", "auc", "baseline_f1"} < scores.keys()
    right = [ROWS[int(row["row"]) - 2]["left"] == row["prediction"].lstrip("'") for row in rows]
    assert (len(rows), np.mean(right)) == (23, pytest.approx(scores["accuracy"]))


def test_columns_are_found_by_name_and_the_label_is_not_needed(churn, tmp_path):
    out, table, _ = churn
    rows, done = predict(out, table)
    assert (done.examples, done.scored) == (120, 119)
    assert list(rows[0]) == ["prediction", "probability_=yes", "probability_no"]
    assert {row["prediction"] for row in rows} == {"'=yes", "no"}
    names = ("spend", "plan", "joined", "age")
    other = [{"note": "a", **{key.upper(): str(row[key]).upper() for key in names}} for row in ROWS]
    again, done = predict(out, write_table(tmp_path / "other.csv", other, delimiter="\t"))
    assert (again, done.scored) == (rows, 0)
    first = predict(out, table, "p.jsonl")[0][0]
    assert first["probability_no"] == float(rows[0]["probability_no"])


def test_a_folder_with_no_predictor_builds_its_built_in_model(churn, tmp_path):
    out, table, scores = churn
    copy = shutil.copytree(out, tmp_path / "out", ignore=shutil.ignore_patterns("*.program"))
    assert predict(copy, table, held_out=True)[1].metrics == pytest.approx(scores, rel=1e-3)


def test_the_command_predicts_values_that_training_never_saw(churn, tmp_path):
    new = [{"age": 30, "plan": "gold", "joined": "3 May 2031", "spend": "NA"}]
    arguments = churn[0], write_table(tmp_path / "new.csv", new), "--out", tmp_path / "p.csv"
    assert Terminal(tmp_path / "home").json("job", "predict", *arguments)["examples"] == 1
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"age": 1, "plan": "a", "spend": 2}], {}, "joined"),
        ([ROWS[1] | {"age": "old"}], {}, "'old'"),
        (ROWS[:50], {"held_out": True}, "had 119 rows with a label, and this file has 49"),
        (ROWS, {"name": "p.xlsx"}, "End --out in .csv or .jsonl"),
    ],
)
def test_a_misfit_is_named_and_writes_nothing(churn, tmp_path, rows, options, message):
    out = shutil.copytree(churn[0], tmp_path / "out", ignore=shutil.ignore_patterns("predictions"))
    with pytest.raises(InputError, match=message):
        predict(out, write_table(tmp_path / "new.csv", rows), **options)
    assert not list(out.glob("predictions/*"))


@pytest.mark.parametrize("name", ["predictor.program", "model.safetensors", "preprocessing.json"])
def test_a_damaged_folder_is_refused(churn, tmp_path, name):
    out = shutil.copytree(churn[0], tmp_path / "out")
    (out / name).write_bytes((out / name).read_bytes()[:-40])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        predict(out, churn[1])


def test_a_users_regression_predicts_without_the_users_code(settings_job, tmp_path):
    (tmp_path / "m.py").write_text("import torch\ndef build(): return torch.nn.Linear(3, 1)")
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez(tmp_path / "d.npz", x=x, y=x.sum(1))
    model, data = {"factory": "m.py:build"}, {"path": "d.npz", "eval": "d.npz"}
    scores = settings_job(tmp_path, model=model, data=data, train=TRAIN).write_output(tmp_path)
    (tmp_path / "m.py").unlink()
    rows, done = predict(tmp_path, tmp_path / "d.npz")
    assert done.metrics == pytest.approx(scores, rel=1e-3)
    errors = [float(row["prediction"]) - y for row, y in zip(rows, x.sum(1), strict=True)]
    assert np.abs(errors).mean() == pytest.approx(scores["mae"], rel=1e-3)


def test_images_are_named_and_scored_by_their_folders(settings_job, tmp_path):
    for number in range(12):
        (place := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 10), (number % 2 * 200, number, 0)).save(place / f"{number}.png")
    data = {"path": "images", "eval": "images"}
    job = settings_job(tmp_path, model={"name": "mlp"}, data=data, train=TRAIN)
    scores = job.write_output(tmp_path / "out")
    rows, done = predict(tmp_path / "out", tmp_path / "images")
    assert done.metrics == pytest.approx(scores, rel=1e-3, abs=1e-5)
    assert all(row["file"][0] == row["prediction"] for row in rows)
    assert predict(tmp_path / "out", tmp_path / "images/b/1.png")[0][0]["prediction"] == "b"


def test_a_text_classifiers_adapters_predict_as_their_pipeline_does(settings_job, tmp_path):
    texts = [{"body": "ab"[n % 2] * (1 + n % 5), "kind": "xy"[n % 2]} for n in range(16)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, texts)))
    model = {"huggingface": save_pretrained("distilbert", tmp_path / "base"), "lora": {}}
    data = {"path": "t.jsonl", "eval": "t.jsonl", "text": "body", "label": "kind"}
    out = tmp_path / "out"
    scores = settings_job(tmp_path, model=model, data=data, train=TRAIN).write_output(out)
    rows, done = predict(out, tmp_path / "t.jsonl")
    assert done.metrics["loss"] == pytest.approx(scores["loss"], rel=1e-3)
    (found,) = transformers.pipeline("text-classification", str(out))("a")
    assert found["label"] == rows[0]["prediction"]
    assert found["score"] == pytest.approx(float(rows[0][f"probability_{found['label']}"]), 1e-4)
