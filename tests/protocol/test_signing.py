"""Typed data and signatures, against eth-account's."""

import pytest
from eth_account.messages import encode_typed_data

from market.base.errors import PeerError
from market.protocol.messages import Audit, Card, Committee, Voucher
from market.protocol.signing import Solidity, sign
from tests.parties import DOMAIN, MINER, make_bid, make_listing, make_terms, named

MESSAGES = [
    make_terms(),
    make_bid(),
    make_listing(),
    Card(peer="n\u00e9", addresses=()),
    Voucher(lease=named("lease"), earned=0, judged=2**64 - 1, is_final=True),
    Voucher(lease=named("lease"), earned=1, judged=2, is_final=True, proved=5),
    Committee(epoch=1, members=(MINER.address,), threshold=1, peers=("n\u00e9",)),
    Audit(lease=named("lease"), member=MINER.address, tasks=(0, 7)),
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_is_hashed_and_signed_as_a_wallet_would(message):
    struct = message.to_struct()
    kinds = [
        m.name
        for f in list(type(message).model_fields.values())[: len(struct)]
        for m in f.metadata
        if isinstance(m, Solidity)
    ]
    fields = [{"name": name, "type": kind} for name, kind in zip(struct, kinds, strict=True)]
    domain = {"name": "Tensorbid", "version": "1"}
    domain |= {"chainId": DOMAIN.chain_id, "verifyingContract": DOMAIN.market}
    theirs = MINER.sign_message(encode_typed_data(domain, {type(message).__name__: fields}, struct))
    ours = sign(message, MINER, DOMAIN)
    assert message.digest(DOMAIN) == theirs.message_hash.to_0x_hex()
    assert (ours.signature, ours.signer(DOMAIN)) == (theirs.signature.to_0x_hex(), MINER.address)


def test_a_signature_that_is_on_no_point_of_the_curve_is_refused():
    signature = "0x" + (5).to_bytes(32).hex() + (1).to_bytes(32).hex() + "1b"
    signed = sign(make_bid(), MINER, DOMAIN).model_copy(update={"signature": signature})
    with pytest.raises(PeerError, match="invalid"):
        signed.signer(DOMAIN)
