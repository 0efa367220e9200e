"""The market of a home's network, as a place to plan and hire one pipeline."""

from functools import cached_property
from pathlib import Path

from ledger.keys import AskPassword, load_key
from market.base.errors import InputError
from market.base.files import AnyPath, absolute
from market.protocol.kinds import STAGE
from market.protocol.listings import Resource, Supply
from market.protocol.runs import RUN_BYTES
from market.protocol.seating import seat_stages
from market.settings.jobfile import MarketSettings
from node.blobs.store import BlobStore
from node.net.places import LOOPBACK
from node.operator.config import load_network, validate_listen
from node.operator.survey import require_supply
from node.poster.stages.draft import PipelineDraft
from node.poster.stages.interface import PipelinePlan
from node.poster.stages.pipeline import LivePipeline
from node.poster.stages.recruiter import lack_of_memory
from node.poster.submit.draft import draft_folder, file_job
from node.runtime.connection import Connection
from node.system.home import Home


class LiveMarketplace:
    def __init__(
        self,
        settings: MarketSettings,
        home: AnyPath | None = None,
        rpc_url: str | None = None,
        keystore: AnyPath | None = None,
        password_file: AnyPath | None = None,
        listen: str = LOOPBACK,
        ask: AskPassword | None = None,
    ) -> None:
        """Raise at once if the wallet cannot pay the budget."""
        validate_listen(listen)
        self._settings = settings
        self._listen = listen
        self._home = place = Home(root) if (root := absolute(home)) else Home.default()
        with place.in_errors():
            (network := load_network(place, rpc_url=rpc_url)).validate_current()
            budget = settings.pay.escrow(network)
            key = load_key(absolute(keystore) or place.wallet, absolute(password_file), ask)
            self._connection = Connection.open(place, network, key, place.poster_data)
            self._network = self._connection.network
            self._connection.account.validate_balance(budget)
        self._scratch = draft_folder(place)
        self.store = BlobStore(Path(self._scratch.name) / "blobs")

    def offered_memory(self) -> list[int]:
        offers = (r.listing.message.memory for r in self._supply.resources if self._could_hire(r))
        # A replay also holds its task's log.
        most = self._supply.replay_memory - RUN_BYTES
        return sorted((min(offer, most) for offer in offers), reverse=True)

    def open(self, plan: PipelinePlan) -> LivePipeline:
        draft = PipelineDraft(self._settings, self.store, plan).within_budget(self._network)
        # No gas is spent on stages that do not fit the miners online.
        needs = [stage.memory for stage in plan.stages]
        rooms = [memory - plan.worker_memory for memory in self.offered_memory()]
        named = {str(number): room for number, room in enumerate(rooms)}
        if seat_stages(dict(enumerate(needs)), named, {}) is None:
            raise InputError(lack_of_memory(needs, rooms))
        folder = file_job(self._home, draft, self._connection, plan.name)
        self.store.folder = folder.blobs
        self.close()
        return LivePipeline(plan, folder, self._connection, self._listen)

    def close(self) -> None:
        self._scratch.cleanup()

    @cached_property
    def _supply(self) -> Supply:
        return require_supply(self._network, self._home)

    def _could_hire(self, resource: Resource) -> bool:
        listing, wanted = resource.listing.message, self._settings.miners
        devices = {device.partition(":")[0] for device in listing.devices}
        return (
            STAGE in listing.kinds
            and (not wanted.only or listing.miner in wanted.only)
            and wanted.device in (None, *devices)
            and listing.memory >= (wanted.memory or 0)
            and (resource.stake > 0 or not listing.rate)
        )
