"""Test the picture and the receipt in a job's output folder."""

import csv
import io

import pytest
from PIL import Image

from node.poster.records.folder import Score
from node.poster.records.receipt import TOTALS, Receipt, receipt_table
from node.poster.training.curve import curve_picture

BLUE = (0x25, 0x63, 0xEB)


def picture_of(*metrics):
    curve = [Score(round=n, step=20 * n, metrics=each) for n, each in enumerate(metrics)]
    return Image.open(io.BytesIO(curve_picture(curve)))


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
