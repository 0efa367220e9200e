"""What a poster is told of the chain before it agrees to pay."""

from unittest.mock import Mock

import pytest

from cli.job.running import _agree_to_pay
from tests.parties import NETWORK


@pytest.mark.parametrize(("confirmations", "wait"), [(0, None), (2, "36 s")])
def test_the_quote_adds_the_wait_for_the_chains_blocks(monkeypatch, confirmations, wait):
    quote = Mock(train_seconds=10, upload_bytes=1000, notes=list)
    draft = Mock(escrow=lambda _: 0, quote=lambda *_: quote)
    connection = Mock(network=NETWORK.model_copy(update={"confirmations": confirmations}))
    connection.view.chain.block_seconds.return_value = 2
    monkeypatch.setattr("cli.job.running.note", (notes := []).append)
    _agree_to_pay(draft, connection, True, {})
    said = " ".join(notes)
    assert "It runs for about 10 s" in said
    assert f"also wait about {wait} for" in said if wait else "also wait" not in said
