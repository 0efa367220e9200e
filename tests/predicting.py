"""Runs `job predict` in this process, and reads what it wrote."""

import csv
import json

from node.poster.data.examples import Reading
from node.poster.using import predicting
from node.poster.using.predict_folder import Preprocessing
from node.poster.using.predict_request import PredictRequest


def predict(folder, data, name="p.csv", *, model=None, max_tokens=8, held_out=False, **reading):
    about, out = Preprocessing.of(folder), folder / "predictions" / name
    request = PredictRequest(folder, about, data, Reading(**reading), model, max_tokens, held_out)
    done = predicting.predict(request, out)
    with out.open(newline="") as file:
        return list(csv.DictReader(file) if out.suffix == ".csv" else map(json.loads, file)), done
