"""Drives the machine by which a poster or a miner sees a lease closed."""

from functools import partial

from market.protocol.closing import CLOSING, Closing, Redeem, Secure, Slash
from market.protocol.lease import Lease
from node.runtime.context import NodeContext
from node.runtime.driver import MachineDriver
from node.runtime.vouchers import secure_lease


class ClosingDriver(MachineDriver[Closing]):
    def __init__(self, node: NodeContext, lease: Lease) -> None:
        super().__init__(node, CLOSING, Closing(party=node.party(lease), lease=lease))
        self.look_at_chain(lease)

    async def carry_out(self, work: Redeem | Slash | Secure) -> None:
        node, lease = self.node, self.state.lease
        if isinstance(work, Redeem):
            await node.settle(lease, node.account.redeem, work.finals)
        elif isinstance(work, Slash):
            await node.settle(lease, node.account.slash, work.result, work.verdicts)
        else:
            await node.settle(lease, partial(secure_lease, node.connection))
