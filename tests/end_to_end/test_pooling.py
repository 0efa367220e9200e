from pathlib import Path

import pytest

from node.poster.output.verify import verify_output
from tests.markets import write_job


@pytest.mark.slow
def test_miners_of_a_wide_job_get_one_mean_and_the_record_still_proves_it(market, tmp_path):
    folder = market.file(write_job(tmp_path, shards=7, steps=3, coverage=1))
    summary = market.run(folder)
    assert summary.state == "done"
    assert sum(miner.audited for miner in summary.miners) == 7 * 3
    assert [len(merged.recipe.step.parts) for merged in folder.rounds()] == [1, 1, 1]
    assert sum(verify_output(Path(summary.model).parent).updates.values()) == 7 * 3
