"""Posts jobs from Python."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from ledger.chain.committee import current_network
from ledger.keys import load_key
from market.base.errors import InputError, TensorbidError
from market.base.files import AnyPath, absolute
from market.settings.jobfile import JobSettings, MarketSettings
from market.settings.network import Tariff
from market.settings.request import ANY_BUDGET, Request, output_folder, reword, rewording
from node.net.places import LOOPBACK
from node.operator.config import load_network, validate_listen
from node.poster.batch.draft import BatchDraft
from node.poster.batch.inputs import Input, find_inputs, given_inputs
from node.poster.handoff.following import ask_coordinator
from node.poster.handoff.giving import choose_coordinator, hand_over, validate_network
from node.poster.records.history import all_jobs, find_job
from node.poster.scheduler import Draft
from node.poster.submit.background import Background
from node.poster.submit.draft import draft_job, file_job, open_draft
from node.poster.training.run import TrainingDraft
from node.runtime.connection import Connection
from node.system.home import Home
from tensorbid.job import Job, JobError, Outputs, Result, in_tokens
from tensorbid.options import (
    FLAG_WORDING,
    WORDING,
    MapOptions,
    Options,
    Tokens,
    map_settings_from,
    settings_from,
)

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.utils.data import Dataset

Inputs = AnyPath | Iterable[AnyPath] | Iterable[bytes] | Mapping[str, bytes | str]
"""Inputs are files, folders or patterns, or else contents, which are numbered unless named."""
Collate = Callable[[list[Any]], Any]
Metrics = Mapping[str, Callable[[Any, Any], "Tensor"]]
"""Each is a function of a batch's output and labels, under the name that it is reported by."""
Loss = str | Callable[[Any, Any], "Tensor"] | Callable[[Any], "Tensor"] | None
"""A loss is a name, a function of a batch's output and labels, or None to follow the model."""


@dataclass(frozen=True)
class Quote:
    """A batch job's `examples` are its inputs. It has no parameters, steps or rounds."""

    examples: int
    parameters: int
    steps: int
    rounds: int
    train_seconds: float
    """The time on the market, which includes the upload at `link_bytes_a_second`."""
    local_seconds: float
    """What the same work would take on this machine alone, with all its cores or its GPU."""
    miners_online: int | None
    likely_cost: Decimal
    max_cost: Decimal
    notes: tuple[str, ...]
    task: str
    classes: tuple[str, ...] | None
    """These are the classes in order, or None unless the job classifies."""
    example: Mapping[str, str]
    """One example, as the job will see it."""
    coordinator_fee: Decimal = Decimal(0)
    """With `hand_off`, the costs include this."""
    upload_bytes: int = 0
    download_bytes: int = 0
    link_bytes_a_second: float | None = None
    """This machine sent a verifier so much just now, if one answered."""
    gas: int = 0
    """The poster's own transactions take about this much."""


class Client:
    """Posts jobs. Like the command line, it defaults to the home's network file and wallet."""

    def __init__(
        self,
        *,
        home: AnyPath | None = None,
        rpc_url: str | None = None,
        keystore: AnyPath | None = None,
        password_file: AnyPath | None = None,
        listen: str = LOOPBACK,
    ) -> None:
        validate_listen(listen)
        self._home = Home(root) if (root := absolute(home)) else Home.default()
        self._background = Background(
            self._home, listen, absolute(keystore), absolute(password_file), rpc_url
        )

    def train(
        self,
        module: "nn.Module",
        dataset: "Dataset[Any]",
        *,
        budget: Tokens | None = None,
        loss: Loss = None,
        eval: "Dataset[Any] | None" = None,
        collate_fn: Collate | None = None,
        metrics: Metrics | None = None,
        out: AnyPath | None = None,
        name: str | None = None,
        hand_off: bool = False,
        **options: Unpack[Options],
    ) -> Job[Result]:
        """Check the job here, and start it. It escrows `budget` tokens without asking.

        `module` is left as it is: load the result's `state_dict()` into it. `eval` stays on this
        machine, and is by default a split of `dataset`. The output goes to `out`, or ./out/ID.
        With `hand_off`, a verifier gets all of the data and runs the job, for a fee.
        """
        with self._home.in_errors(), rewording(WORDING):
            job = settings_from(budget, options, module)
            job.pay.escrow(self._tariff())
            drafting = partial(self._draft, job, module, dataset, eval, loss, collate_fn, metrics)
            name = name or type(module).__name__
            posted = self._post(job, drafting, name, out, Path.cwd(), hand_off)
        if hasattr(module, "peft_config"):
            posted._frozen = module.state_dict()
        return posted

    def map(
        self,
        program: AnyPath,
        inputs: Inputs,
        *,
        budget: Tokens | None = None,
        out: AnyPath | None = None,
        name: str | None = None,
        hand_off: bool = False,
        **options: Unpack[MapOptions],
    ) -> Job[Outputs]:
        """Run `program` once on each input. It escrows `budget` tokens without asking.

        `program` is a .wasm file, an image archive or an image's name with its digest. It reads
        an input on stdin, and its stdout goes to a file of that input's name in `out`, or ./out/ID.
        """
        with self._home.in_errors(), rewording(WORDING):
            job, tariff = map_settings_from(os.fspath(program), budget, options), self._tariff()
            job.pay.escrow(tariff)
            make = partial(BatchDraft.make, job, _inputs(inputs), tariff, self._home)
            drafting = partial(open_draft, self._home, make)
            return self._post(job, drafting, name or job.task.name, out, Path.cwd(), hand_off)

    def quote(
        self,
        module: "nn.Module",
        dataset: "Dataset[Any]",
        *,
        budget: Tokens = ANY_BUDGET,
        loss: Loss = None,
        eval: "Dataset[Any] | None" = None,
        collate_fn: Collate | None = None,
        metrics: Metrics | None = None,
        out: AnyPath | None = None,
        name: str | None = None,
        hand_off: bool = False,
        **options: Unpack[Options],
    ) -> Quote:
        """Price a call of `train` with the same arguments. It is free, and needs no wallet."""
        with self._home.in_errors(), rewording(WORDING):
            job, tariff = settings_from(budget, options, module), self._tariff()
            with self._draft(job, module, dataset, eval, loss, collate_fn, metrics) as draft:
                return self._quote(replace(draft, hands_off=hand_off), tariff)

    def quote_map(
        self,
        program: AnyPath,
        inputs: Inputs,
        *,
        budget: Tokens = ANY_BUDGET,
        out: AnyPath | None = None,
        name: str | None = None,
        hand_off: bool = False,
        **options: Unpack[MapOptions],
    ) -> Quote:
        """Price a call of `map` with the same arguments. It is free, and needs no wallet."""
        with self._home.in_errors(), rewording(WORDING):
            job, tariff = map_settings_from(os.fspath(program), budget, options), self._tariff()
            make = partial(BatchDraft.make, job, _inputs(inputs), tariff, self._home)
            with open_draft(self._home, make) as draft:
                return self._quote(replace(draft, hands_off=hand_off), tariff)

    def submit(
        self, file: AnyPath, *, out: AnyPath | None = None, hand_off: bool = False
    ) -> Job[Any]:
        """Start the job in a job.toml, as `tensorbid job submit --yes --detach` does."""
        request = Request.load(Path(file).expanduser())
        drafting = partial(draft_job, self._home, request.job, self._tariff())
        with self._home.in_errors(), rewording(FLAG_WORDING):
            return self._post(request.job, drafting, request.name, out, request.folder, hand_off)

    def job(self, id: str) -> Job[Any]:
        """Return the job with this id, or with an id that starts with it."""
        home, flags = self._home, self._background
        with home.in_errors():
            return Job(find_job(home, id, flags.keystore, flags.rpc_url), flags)

    def jobs(self) -> list[Job[Any]]:
        """Return all the jobs that were posted from this home, the oldest first."""
        flags = self._background
        return [Job(each, flags) for each in all_jobs(self._home, flags.keystore, flags.rpc_url)]

    def __repr__(self) -> str:
        return f"Client(home={str(self._home.root)!r})"

    def _quote(self, draft: Draft, tariff: Tariff) -> Quote:
        quote, facts = draft.quote(tariff, self._home), cast(dict[str, int], draft.facts)
        found = draft.prepared.description if isinstance(draft, TrainingDraft) else None
        return Quote(
            examples=facts.get("inputs") or facts["examples"],
            parameters=facts.get("parameters", 0),
            steps=facts.get("steps", 0),
            rounds=facts.get("rounds", 0),
            train_seconds=quote.train_seconds,
            local_seconds=quote.local_seconds,
            miners_online=quote.miners,
            likely_cost=in_tokens(tariff, quote.likely_cost),
            max_cost=in_tokens(tariff, quote.max_cost(draft.job.pay.escrow(tariff))),
            notes=tuple(map(self._reworded, quote.notes())),
            task=found.task if found else "custom",
            classes=found.classes if found else None,
            example=found.example if found else {},
            coordinator_fee=in_tokens(tariff, quote.coordinator_fee if draft.hands_off else 0),
            upload_bytes=quote.upload_bytes,
            download_bytes=quote.download_bytes,
            link_bytes_a_second=quote.link_speed,
            gas=quote.gas,
        )

    def _reworded(self, note: str) -> str:
        return self._home.in_commands(reword(note, WORDING))

    def _tariff(self) -> Tariff:
        if not self._home.network.exists():
            return Tariff()
        return current_network(load_network(self._home, rpc_url=self._background.rpc_url))

    def _draft(
        self,
        job: JobSettings,
        module: "nn.Module",
        dataset: "Dataset[Any]",
        held_out: "Dataset[Any] | None",
        loss: Loss,
        collate: Collate | None,
        metrics: Metrics | None,
    ) -> AbstractContextManager[TrainingDraft]:
        from node.poster.models import prepare_objects

        prepare = partial(prepare_objects, module, dataset, held_out, loss, job.train)
        prepare = partial(prepare, collate=collate, metrics=metrics)
        return open_draft(self._home, partial(TrainingDraft.make, job, prepare))

    def _post(
        self,
        job: MarketSettings,
        drafting: Callable[[], AbstractContextManager[Draft]],
        name: str,
        out: AnyPath | None,
        parent: Path,
        hand_off: bool,
    ) -> Job[Any]:
        home, background, out = self._home, self._background, absolute(out)
        background.validate()
        network = load_network(home, rpc_url=background.rpc_url)
        network.validate_current()
        key = load_key(background.keystore or home.wallet, background.password_file)
        connection = Connection.open(home, network, key, home.poster_data)
        if hand_off:
            validate_network(network)
        else:
            connection.account.validate_balance(job.pay.escrow(network))
        with drafting() as draft:
            for note in draft.notes:
                warnings.warn(self._reworded(note), stacklevel=3)
            agreed, coordinator = replace(draft, hands_off=hand_off), None
            if hand_off:
                connection.account.validate_balance(agreed.escrow(network))
                coordinator = choose_coordinator(home, network, agreed).coordinator
            place = partial(output_folder, out, parent)
            folder = file_job(home, agreed, connection, name, place, coordinator)
        posted: Job[Any] = Job(folder, background)
        if not hand_off:
            return posted.resume()
        try:
            hand_over(folder, connection)
        except TensorbidError as error:
            is_paused = folder.is_held
            steps = (
                "\nresume() runs it on this machine, and cancel() returns its money." * is_paused
            )
            failure = JobError(f"Job {posted.id[:10]} was not handed off. {error}{steps}")
            failure.job = posted
            raise failure from None
        ask_coordinator(home, folder, background.rpc_url)
        return posted


def _inputs(inputs: Inputs) -> list[Input]:
    if isinstance(inputs, Mapping):
        if all(isinstance(k, str) and isinstance(v, str | bytes) for k, v in inputs.items()):
            contents = {k: v.encode() if isinstance(v, str) else v for k, v in inputs.items()}
            return given_inputs(contents)
    else:
        is_many = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes)
        items: list[Any] = list(cast(Iterable[Any], inputs)) if is_many else [inputs]
        if all(isinstance(item, bytes) for item in items):
            width = len(str(len(items) - 1))
            return given_inputs({f"{number:0{width}}": item for number, item in enumerate(items)})
        if all(isinstance(item, str | PathLike) and os.fspath(item) for item in items):
            return find_inputs([Path(item).expanduser().absolute() for item in items])
    raise InputError("Give inputs as paths or patterns, as a list of bytes, or as {name: bytes}.")
