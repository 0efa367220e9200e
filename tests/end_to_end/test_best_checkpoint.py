"""A job that overfits gives its best checkpoint, and stops early if it is asked to."""

import csv
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from market.base.errors import TensorbidError
from node.poster.output.replay import replay_output
from node.poster.output.verify import open_history, verify_output
from node.poster.records.sealing import seal_history
from tests.end_to_end.overfitting import write_overfitting
from tests.events import read_scalars

pytestmark = pytest.mark.slow


def held_out_loss(folder):
    rows = torch.tensor(np.loadtxt(folder / "eval.csv", delimiter=",", skiprows=1))
    output = F.linear(rows[:, :64].float(), **load_file(folder / "out" / "model.safetensors"))
    return F.cross_entropy(output, rows[:, 64].long()).item()


def test_a_job_stops_early_and_proves_its_best_checkpoint(market, tmp_path):
    path, out = write_overfitting(tmp_path, shards=1, patience=3), tmp_path / "out"
    folder = market.file(path)
    summary = market.run(folder)
    assert (summary.state, summary.error, summary.warnings) == ("done", None, ())
    assert summary.kept_round < summary.rounds_done < summary.rounds
    assert sum(lease.sound for lease in market.leases(folder)) == 5 * summary.rounds_done
    assert summary.metrics["loss"] == pytest.approx(held_out_loss(tmp_path), rel=1e-4)
    with (out / "curve.csv").open() as file:
        *_, kept, _, _, last = rows = list(csv.DictReader(file))
    assert kept == min(rows, key=lambda row: float(row["loss"]))
    assert (kept["round"], kept["kept"], last["lr"]) == (str(summary.kept_round), "1", "0.01")
    assert float(last["train_loss"]) < float(kept["train_loss"])
    scalars = read_scalars(*out.glob("tensorboard/*"))
    assert scalars["train/loss"][-1] == pytest.approx((5 * summary.rounds_done, summary.train_loss))
    assert [step for step, _ in scalars["eval/loss"]] == [int(row["step"]) for row in rows]

    shown = market.terminal.run("job", "status", summary.job).stdout
    assert ("stopped early" in shown, f"round {summary.kept_round}," in shown) == (True, True)
    replayed = replay_output(out, path)
    assert (replayed.kept_round, replayed.replayed) == (summary.kept_round, summary.rounds_done)
    assert f"the first {summary.kept_round} of {summary.rounds_done} rounds" in str(replayed)
    for number, fault in ((None, "not what the updates give"), (0, "does not fit")):
        history = open_history(out).model_copy(update={"kept": number})
        (out / "record" / "record.json").write_bytes(seal_history(history, market.poster.key))
        with pytest.raises(TensorbidError, match=fault):
            verify_output(out)


def test_a_paused_job_that_lost_its_scores_finds_its_best_checkpoint_again(market, tmp_path):
    folder, pause = market.file(write_overfitting(tmp_path, steps=9000)), threading.Event()

    def pause_once_logged(summary):
        is_logged = any(each.stat().st_size for each in tmp_path.glob("out/tensorboard/*"))
        if is_logged and summary.rounds_done >= 30:
            pause.set()

    with pytest.raises(TensorbidError, match="Stopped"):
        market.run(folder, pause=pause, watch=pause_once_logged)
    assert read_scalars(*tmp_path.glob("out/tensorboard/*"))["train/loss"]
    best = min(folder.progress().curve[1:], key=lambda score: score.metrics["loss"])
    folder.write_progress(folder.progress().model_copy(update={"curve": ()}))
    folder.request_cancel()
    summary = market.run(folder)
    assert (summary.state, summary.metrics) == ("cancelled", best.metrics)
    assert verify_output(tmp_path / "out").kept_round == best.round < summary.rounds_done
