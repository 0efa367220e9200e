"""Opens models on a running testnet, trains them, and checks what their leases were paid."""

from contextlib import contextmanager

import torch
from torch.nn import functional as F

from market.protocol.lease import LeaseState
from node.poster.hiring.auctioneer import Auctioneer
from node.poster.records.folder import JobFolder
from node.poster.stages import live_lease, marketplace
from node.poster.submit.draft import file_job
from node.system.waiting import Signal
from tensorbid.distributed import DistributedModel
from tests.compute.stages.models import rows
from tests.compute.stages.twin import Twin


@contextmanager
def distributing(market, monkeypatch, honest):
    """Gives a way to open models, with short tasks so that a few steps make several."""

    def distribute(module, miners=honest, script=None, **options):
        def file_with_script(*arguments):
            folder = file_job(*arguments)
            (folder.path / "miner").write_text(script)
            return folder

        if script:
            monkeypatch.setattr(marketplace, "file_job", file_with_script)
            await_bid(monkeypatch, market.member("cheater-1").address)
            miners = [*miners, "cheater-1"]
        named = [market.member(name).address for name in miners]
        options = {"stages": 2, "budget": "0.1", "miners": named} | options
        models.append(DistributedModel(module, home=market.home.root, **options))
        return models[-1]

    models = []
    monkeypatch.setattr(live_lease, "RUN_SECONDS", 0.2)
    monkeypatch.setattr(live_lease, "UPKEEP_SHARE", 1)
    try:
        yield distribute
    finally:
        for model in models:
            model.close()


def unhired(module, **options):
    """Return the model on stages in this process. Hired ones must give the same bits."""
    return DistributedModel(module, marketplace=Twin(), **{"stages": 2} | options)


def await_bid(monkeypatch, address):
    """So that who wins the first auction does not depend on how busy the machine is."""

    async def take_together(auctioneer, caller, bid):
        awaited.discard(caller.address)
        arrived.notify()
        await arrived.until(lambda: not awaited)
        return await take_bid(auctioneer, caller, bid)

    awaited, arrived, take_bid = {address}, Signal(), Auctioneer._take_bid
    monkeypatch.setattr(Auctioneer, "_take_bid", take_together)


def leases(market, job, name=None):
    return market.leases(JobFolder.find(market.home, job), name)


def settle(market, model):
    model.close()
    market.assert_settled(model.summary)
    return {lease.id: lease for lease in leases(market, model.job)}


def assert_all_paid(market, closed, answered, summary):
    assert {lease.state for lease in closed.values()} == {LeaseState.FINISHED}
    assert {name: lease.sound for name, lease in closed.items() if lease.sound} == answered
    market.assert_paid(summary.paid, closed.values())


def trainer(model):
    optimizer = model.create_optimizer(torch.optim.AdamW, lr=0.01)

    def step(seed, between=lambda: None, count=8):
        x, y = rows(count, seed)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        between()
        loss.backward()
        optimizer.step()

    return step


def train_both(model, local, seeds):
    ours, theirs = trainer(model), trainer(local)
    for seed in seeds:
        ours(seed)
        theirs(seed)
