"""Test the curves and the receipt in a job's output folder."""

import csv
import io

import pytest
from PIL import Image

from node.poster.records.folder import Score, Trained
from node.poster.records.metrics import show_metrics
from node.poster.records.receipt import TOTALS, Receipt, receipt_table
from node.poster.training.curve import curve_picture, curve_table
from node.poster.training.events import FOLDER, EventLog
from tests.events import read_scalars
from tests.parties import named

BLUE = (0x25, 0x63, 0xEB)


METRICS = {"loss": 0.5, "accuracy": 0.9, "majority": 0.6, "f1": 0.8, "baseline_f1": 0.25}


def curve_of(*metrics, every=1):
    return tuple(
        Score(round=every * n, step=20 * every * n, metrics=each, is_kept=n == 1)
        for n, each in enumerate(metrics)
    )


def trained_of(*losses):
    return tuple(
        Trained(step=20 * n, loss=loss, lr=1 / n, seconds=n) for n, loss in enumerate(losses, 1)
    )


def picture_of(*metrics, trained=()):
    return Image.open(io.BytesIO(curve_picture(curve_of(*metrics), trained)))


def test_each_metric_is_shown_beside_its_baseline():
    assert show_metrics(METRICS | {"mine\x1b": 2e7, "baseline_of_nothing": 0}) == (
        "loss 0.5000, accuracy 90.0% (baseline 60.0%), f1 0.8000 (baseline 0.2500), "
        "mine  2.000e+07, baseline_of_nothing 0.0000"
    )


def test_the_table_has_the_training_since_the_row_before_and_names_stay_text():
    curve = curve_of(*({"loss": loss, "=A1": 7} for loss in (3, 2, 4)), every=2)
    assert curve_table(curve, trained_of(3, 2, None, 1)).decode().splitlines() == [
        "round,step,loss,'=A1,train_loss,lr,kept",
        "0,0,3.0,7.0,,,0",
        "2,40,2.0,7.0,2.5,0.5,1",
        "4,80,4.0,7.0,1.0,0.25,0",
    ]


def test_the_training_loss_and_the_rate_get_panels_and_a_baseline_gets_none():
    picture = picture_of(METRICS, METRICS, trained=trained_of(*[1, None, 9e29] * 400))
    one = picture_of({"loss": 3.9})
    assert picture.size == (2 * one.width, 3 * one.height)


def test_tensorboards_file_grows_and_starts_again_after_a_rollback(tmp_path):
    events, folder = EventLog(tmp_path, named("job"), 0), tmp_path / FOLDER
    events.write(trained_of(3), curve_of(METRICS))
    (first,) = folder.iterdir()
    events.write(trained_of(3, None, 1), curve_of(METRICS, METRICS))
    scalars = read_scalars(first)
    assert scalars["train/loss"] == [(20, 3), (60, 1)]
    assert scalars["eval/f1_baseline"] == [(0, 0.25), (20, 0.25)]
    assert [step for step, _ in scalars["train/learning_rate"]] == [20, 40, 60]

    events.write(trained_of(3, 2), curve_of(METRICS))
    events.close()
    (second,) = folder.iterdir()
    assert second.name > first.name
    assert read_scalars(second)["train/loss"] == [(20, 3), (40, 2)]


def test_a_small_fall_in_the_loss_is_plain_to_see_and_accuracy_gets_a_panel():
    picture = picture_of({"loss": 3.9, "accuracy": 0.3}, {"loss": 3.7, "accuracy": 0.4})

    def depth_of_line(x):
        return next(y for y in range(60, picture.height) if picture.getpixel((x, y)) == BLUE)

    assert depth_of_line(560) - depth_of_line(120) > picture.height / 3
    assert picture.width == 2 * picture_of({"loss": 3.9}).width


@pytest.mark.parametrize("losses", [(0, 0), (-1, -3e38)])
def test_a_flat_or_wild_loss_is_drawn(losses):
    picture = picture_of(*({"loss": loss} for loss in losses))
    assert BLUE in {colour for _, colour in picture.crop((0, 60, 640, 440)).getcolors(10_000)}


@pytest.mark.parametrize(
    ("name", "cell"),
    [("digits", "digits"), ("=1+1", "'=1+1"), ("\t@A1", "' @A1"), ("a;=1\n+2", "a =1 +2")],
)
def test_a_receipts_text_stays_text_and_its_amounts_stay_exact(name, cell):
    receipt = Receipt.model_construct(
        **{"job": "0x01", "name": name, "symbol": "-A1", "decimals": 18},
        **{"leases": (), "payments": (), **dict.fromkeys(TOTALS, 10**24 + 1)},
    )
    rows = list(csv.DictReader(io.StringIO(receipt_table(receipt))))
    assert {(row["name"], row["token"], row["amount"]) for row in rows} == {
        (cell, "'-A1", "1000000.000000000000000001")
    }
