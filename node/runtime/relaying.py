"""A relay keeps no books, so it asks the chain for the network's verifiers now and then."""

import trio

from ledger.chain.committee import current_network
from node.net.overlay import Overlay

_POLLS_BETWEEN_READS = 30


async def follow_verifiers(overlay: Overlay) -> None:
    """Run until cancelled. A relay that cannot reach the chain keeps the verifiers that it has."""
    network = overlay.peers.network
    while network.has_committee_on_chain:
        network = await trio.to_thread.run_sync(current_network, network, abandon_on_cancel=True)  # type: ignore[call-arg]
        overlay.follow(network)
        await trio.sleep(_POLLS_BETWEEN_READS * network.timing.poll)
