"""Jobs posted from Python."""

import asyncio
import copy
import signal
from decimal import Decimal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from node.poster.records.folder import JobFolder
from node.poster.records.history import job_summary
from node.testnet.demo import JOB_FILE
from tensorbid import Client, JobError
from tests.commands import processes_under
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = nn.Linear(32, 10), nn.Linear(32, 10)

    def forward(self, top, bottom):
        return self.top(top) + self.bottom(bottom)


def smoothed(output, labels):
    return nn.functional.cross_entropy(output, labels, label_smoothing=0.1)


def digit_halves():
    rows = torch.tensor(np.loadtxt(JOB_FILE.with_name("digits.csv"), delimiter=",", skiprows=1))
    columns = (*(rows[:, :64].float() / 16).chunk(2, dim=1), rows[:, 64].long())
    return (TensorDataset(*(c[part] for c in columns)) for part in np.s_[300:, :300])


@pytest.mark.filterwarnings("error:.*signal handling")
def test_a_notebook_trains_a_module_of_two_inputs_with_its_own_loss(market, tmp_path):
    module, (dataset, held_out) = Halves().eval(), digit_halves()
    first, seed, funds = copy.deepcopy(module.state_dict()), torch.get_rng_state(), market.funds
    client = Client(home=market.home.root)
    arguments = {"loss": smoothed, "eval": held_out, "steps": 60, "lr": 0.03, "budget": 5}

    async def cell():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        quote = client.quote(module, dataset, **arguments)
        job = client.train(module, dataset, **arguments, out=tmp_path)
        return quote, job, job.wait(timeout=200)

    quote, job, result = asyncio.run(cell())

    assert not module.training
    assert torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close(module.state_dict(), first, rtol=0, atol=0)
    *inputs, labels = held_out.tensors
    untrained = smoothed(module(*inputs), labels).item()
    module.load_state_dict(result.state_dict())
    assert smoothed(module(*inputs), labels).item() == pytest.approx(result.metrics["loss"], 1e-4)
    assert (module(*inputs).argmax(1) == labels).float().mean() > 0.8
    start = (result.folder / "curve.csv").read_text().splitlines()[1].split(",")
    assert [float(cell) for cell in start[:3]] == pytest.approx([0, 0, untrained], 1e-4)
    spent = result.costs.paid + result.costs.fees
    assert 0 < spent == Decimal(funds - market.funds).scaleb(-18) <= quote.max_cost
    assert quote.miners_online
    assert quote.link_bytes_a_second > 0 < quote.download_bytes < quote.upload_bytes
    status = job.status()
    assert (status.train_loss < untrained, 0 <= status.lr < 0.03) == (True, True)
    assert 0 < result.kept_round == status.kept_round <= status.rounds
    assert job.id in [each.id for each in client.jobs()]
    assert "'Halves': done" in repr(client.job(job.id[:10]))


def test_a_job_whose_process_is_killed_says_so_and_is_cancelled(market, tmp_path):
    job = Client(home=market.home.root).submit(write_job(tmp_path, steps=3000))
    try:
        with pytest.raises(TimeoutError, match="still running"):
            job.wait(timeout=0)
        wait_for(lambda: job.status().rounds_done)
        (process,) = processes_under(f"resume {job.id}")
        process.send_signal(signal.SIGTERM)
        with pytest.raises(JobError, match=r"is paused\. Stopped\."):
            job.wait(timeout=100)
    finally:
        assert job.cancel(timeout=100).state == "cancelled"
    with pytest.raises(JobError, match="was cancelled"):
        job.wait()
    assert job.result().state_dict()["weight"].shape == (10, 64)
    market.assert_settled(job_summary(market.home, JobFolder.find(market.home, job.id)))
