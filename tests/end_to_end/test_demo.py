import csv
import json
import runpy
import signal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from node.testnet.demo import JOB_FILE
from tests.commands import Terminal, TrueTerminal, finish, processes_under
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


def test_the_demo_trains_catches_the_cheat_and_cleans_up(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    terminal = Terminal(tmp_path / "home")
    summary = TrueTerminal(tmp_path / "home", TMPDIR=str(scratch)).json("demo")

    assert summary["state"] == "done"
    assert summary["metrics"]["accuracy"] >= 0.95
    amount = {
        key: int(summary[key]) for key in ("budget", "compensation", "paid", "fees", "refunded")
    }
    assert amount["budget"] + amount["compensation"] == (
        amount["paid"] + amount["fees"] + amount["refunded"]
    )
    (cheat,) = (miner for miner in summary["miners"] if int(miner["slashed"]))
    assert (cheat["earned"], cheat["audited"]) == ("0", 1)
    assert sum(int(miner["earned"]) > 0 for miner in summary["miners"]) == 3
    assert sum(int(miner["earned"]) for miner in summary["miners"]) == amount["paid"]
    assert not processes_under(scratch)
    assert not list(scratch.glob("tensorbid-*"))

    model = Path(summary["model"])
    assert_itemised(model.parent, summary)
    module = runpy.run_path(str(model.with_name("model.py")))["build"]()
    module.load_state_dict(load_file(model))
    rows = torch.from_numpy(np.loadtxt(JOB_FILE.with_name("digits.csv"), delimiter=",", skiprows=1))
    assert (module.eval()(rows[:, :64].float()).argmax(1) == rows[:, 64]).float().mean() >= 0.95

    assert cheat["address"] not in terminal.json("job", "verify", model.parent)["updates"]
    save_file({key: tensor + 1e-3 for key, tensor in load_file(model).items()}, model)
    assert "has been changed" in terminal.error("job", "verify", model.parent, code=1)
    assert json.loads(model.with_name("preprocessing.json").read_text())["classes"][9] == "9"
    with model.with_name("curve.csv").open() as file:
        start = next(csv.DictReader(file))
    assert (start["step"], float(start["accuracy"]) < 0.5) == ("0", True)
    with Image.open(model.with_name("curve.png")) as picture:
        picture.verify()


def assert_itemised(folder, summary):
    receipt = json.loads((folder / "receipt.json").read_text())
    assert (receipt["version"], receipt["state"], receipt["in_escrow"]) == (1, "done", "0")
    leases = receipt["leases"]
    assert all(int(each["pay"]) == each["units"] * int(each["price"]) for each in leases)
    assert sum(int(each["slashed"]) for each in leases) >= int(summary["compensation"]) > 0
    with (folder / "receipt.csv").open() as file:
        rows = list(csv.DictReader(file))

    def added(column, **where):
        return 10**18 * sum(Fraction(r[column]) for r in rows if where.items() <= r.items())

    for total, column, kind in (("paid", "pay", "pay"), ("fees", "fees", "fee")):
        assert added(column, item="lease") == added("amount", item="payment", kind=kind)
        assert added(column, item="lease") == added("amount", kind=total) == int(summary[total])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_demo_leaves_no_process(tmp_path, stop):
    demo = Terminal(tmp_path / "home", TMPDIR=str(tmp_path)).start("demo")
    try:
        # Once while the nodes load, and once while they train.
        wanted = "*/testnet/miner-2.log" if stop == signal.SIGINT else "*/jobs/0x*/journal.jsonl"
        wait_for(lambda: list(tmp_path.glob(wanted)))
    finally:
        demo.send_signal(stop)
    finish(demo, code=130)
    assert not processes_under(tmp_path)
    assert not list(tmp_path.glob("tensorbid-*"))
