"""What a forged carried state can gain a stage's miner, and what its caller gets to save."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from market.base.errors import InputError, TaskError
from market.compute.stages.calls import StageState
from market.compute.stages.frames import write_frame
from market.protocol.messages import MAX_LEASE_TASKS
from market.protocol.pricing import required_bond
from market.protocol.spec import FULL_COVERAGE
from market.settings.jobfile import MarketSettings
from market.settings.network import Tariff
from market.settings.request import job_from
from node.poster.stages.draft import PipelineDraft
from node.poster.stages.interface import FalseWork
from tensorbid.distributed import FalseWorkError
from tests.compute.stages.models import language_model, rows, skip
from tests.poster.stages.test_traced import train

pytestmark = pytest.mark.slow
TARIFF = Tariff()


def draft_of(twin, plan=None, **given):
    settings = job_from({"pay.budget": "100"} | given, MarketSettings, "test")
    return PipelineDraft(settings, twin.store, plan or twin.plan).within_budget(TARIFF)


def mean_gain(draft, cheap_units):
    """Return what one forged state gains at the maximum price, if it saves `cheap_units`."""
    spec, price = draft.spec(TARIFF), draft.costs(TARIFF).max_price
    caught = spec.coverage / FULL_COVERAGE
    return (1 - caught) * cheap_units * price - caught * required_bond(spec, price, MAX_LEASE_TASKS)


def whole_share(draft):
    costs = draft.costs(TARIFF)
    return TARIFF.parse("100") // (costs.shards * (costs.max_price + costs.fees))


@pytest.mark.parametrize("given", [{}, {"audit.coverage": 0.05}], ids=["default", "sampled"])
@pytest.mark.parametrize("training", [True, False], ids=["weights", "buffers"])
def test_forging_a_state_that_lasts_loses_money_though_it_makes_the_whole_job_free(
    distribute, training, given
):
    model, twin = distribute(skip(norm=nn.BatchNorm1d), stages=1, training=training)
    model.train()(rows()[0])
    draft = draft_of(twin, **given)
    assert draft.spec(TARIFF).coverage == given.get("audit.coverage", 1) * FULL_COVERAGE
    assert mean_gain(draft, whole_share(draft)) < 0


def test_a_sample_that_no_bond_can_make_safe_is_refused_before_the_escrow(distribute):
    model, twin = distribute(skip(), stages=1)
    model(rows()[0])
    with pytest.raises(InputError, match=r"Raise audit\.coverage"):
        draft_of(twin, **{"audit.coverage": 0.01})


def test_forging_caches_loses_money_though_it_makes_every_open_request_free(distribute):
    model, twin = distribute(language_model(), stages=1, training=False)
    request, twin.units_left = model.decoder().open(), 10**9
    for _ in range(300):
        request.extend([1])
    cheap_units = math.ceil((10**9 - twin.units_left) * model.decoder().room / 300)
    # This imitates a large model, whose caches feed far more work than its largest call.
    plan = replace(twin.plan, call_units=cheap_units // 30)
    assert draft_of(twin, plan).spec(TARIFF).coverage == FULL_COVERAGE
    assert mean_gain(draft_of(twin, plan, **{"audit.coverage": 0.5}), cheap_units) < 0


def test_a_model_that_only_answers_has_no_buffer_to_forge_and_is_sampled(distribute):
    model, twin = distribute(skip(norm=nn.BatchNorm1d), stages=1, training=False)
    model(rows()[0])
    assert draft_of(twin).spec(TARIFF).coverage == FULL_COVERAGE // 20
    index = model._passes.client.places["norm.running_var"][1]
    forged = write_frame(StageState(stage=0), {f"value/{index}": torch.full((16,), 1e30).numpy()})
    with pytest.raises(TaskError, match="keeps fixed"):
        twin.reopen(0, forged)
    with pytest.raises(InputError, match="pass training=True"):
        model.train()(rows()[0])
    model.eval().norm.running_var.zero_()
    with pytest.raises(InputError, match="running_var was changed"):
        model(rows()[0])


@pytest.mark.parametrize(
    "save",
    [
        lambda model, _, folder: model.save_pretrained(folder),
        lambda model, _, folder: (model.close(), model.save_pretrained(folder)),
        lambda model, *_: model.state_dict(),
        lambda model, *_: model.middle.state_dict(),
        lambda _, optimizer, __: optimizer.state_dict(),
    ],
    ids=["folder", "closed", "model", "layer", "optimizer"],
)
def test_nothing_is_saved_before_its_audit_is_over(distribute, tmp_path, save):
    model, twin = distribute(skip(), stages=2)
    train(model, optimizer := model.create_optimizer(), range(2))
    twin.pending.append(FalseWork(1, "0xcheat", range(4, 5), "its replay differs"))
    with pytest.raises(FalseWorkError, match="0xcheat on stage 1"):
        save(model, optimizer, tmp_path)
    assert not list(tmp_path.iterdir())
