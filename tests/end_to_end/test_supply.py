"""Live prices, named miners and cached weights, on the shared market."""

import pytest

from market.settings.jobfile import JobFile
from market.settings.reading import load_settings
from node.operator.survey import survey
from node.poster.submit.draft import draft_job
from tests.markets import write_job
from tests.waiting import wait_for

pytestmark = pytest.mark.slow
FROZEN_BYTES = 4 * 64 * 512
MODEL = """import torch
def build():
    frozen = torch.nn.Linear(64, 512).requires_grad_(False)
    return torch.nn.Sequential(frozen, torch.nn.Linear(512, 10))
"""


def test_a_listed_miner_is_named_quoted_hired_and_sent_frozen_weights_once(market, tmp_path):
    network, miner = market.poster.network, market.member("miner-2").address
    wait_for(lambda: len(survey(network, market.home).resources) == 5)
    cheat, *honest = market.terminal.json("resources")
    assert cheat["address"] == market.member("cheater-1").address
    assert {(each["device"], each["price"]) for each in honest} == {("cpu", str(10**18))}

    jobs = [write_job(tmp_path / name, shards=1, steps=2) for name in ("first", "second")]
    for job in jobs:
        job.with_name("model.py").write_text(MODEL)
        job.write_text(f'{job.read_text()}[miners]\nonly = "{miner.lower()}"\n')
    with draft_job(market.home, load_settings(jobs[0], JobFile)) as draft:
        quote = draft.quote(network, market.home)
    folders = [market.file(job) for job in jobs]
    first, second = (market.run(folder) for folder in folders)

    assert [each.address for each in first.miners + second.miners] == [miner, miner]
    assert (quote.miners, quote.likely_cost) == (1, first.paid + first.fees)
    assert quote.max_cost(first.budget) == folders[0].record().max_cost
    assert f"No bid on job {first.job[:10]}: it names other miners" in (
        market.testnet.files.log("miner-1").read_text()
    )
    assert first.bytes.data - second.bytes.data >= FROZEN_BYTES
    sent = [sum(dict(summary.bytes).values()) for summary in (first, second)]
    assert sent[0] - sent[1] > 1.5 * FROZEN_BYTES, "the verifier keeps them too"
