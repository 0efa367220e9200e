"""A poster needs nothing that only Linux has. Its miners and verifier do run on Linux."""

import csv

import pytest

from tests.commands import ROOT, TrueTerminal
from tests.workbooks import workbook

pytestmark = pytest.mark.slow


def test_a_spreadsheet_becomes_a_model_and_predictions(market, tmp_path):
    terminal = TrueTerminal(market.home.root, PYTHONPATH=str(ROOT / "tests" / "like_a_mac"))
    rows = [[n % 7, n % 5, "xy"[n % 7 > 3]] for n in range(200)]
    (data := tmp_path / "table.xlsx").write_bytes(workbook(Data=[["a", "b", "kind"], *rows]))
    out, flags = tmp_path / "out", ("--model", "mlp", "--data", data, "--label", "kind")

    summary = terminal.json("job", "submit", *flags, "--steps", 60, "--out", out, "--yes")
    assert summary["state"] == "done"
    terminal.run("job", "predict", out, data, "--out", tmp_path / "predictions.csv")
    with (tmp_path / "predictions.csv").open() as file:
        predicted = [row["prediction"] for row in csv.DictReader(file)]
    assert sum(kind == row[2] for kind, row in zip(predicted, rows, strict=True)) > 180
