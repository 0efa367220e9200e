"""Makes calls to a model's hired stages, and reports what the audits say of their replies."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from market.base.blobs import MAX_BLOB_BYTES
from market.base.errors import InputError, PeerError, TaskError, TensorbidError
from market.compute.program.machines.interface import widened
from market.compute.program.tensors import Array, Arrays, TensorSpec
from market.compute.stages.calls import Action, Reply, StageCall
from market.compute.stages.frames import read_frame, write_frame
from market.compute.stages.language_options import Language
from market.compute.stages.runner import first_state
from market.compute.stages.units import CALL, UNIT, units_of, upkeep_effort
from market.compute.stages.work import Holding, StageWork, write_weights
from market.compute.training.descent import PARAMETER
from market.protocol.runs import MAX_CALL_BYTES
from node.poster.stages.interface import FalseWork, Marketplace, PipelinePlan, ShardCall, Stage
from node.poster.stages.model.parts import widened_spec
from node.poster.stages.model.sources import ModelSource
from node.poster.stages.probe import Probe
from node.poster.stages.splitting import Run

log = logging.getLogger(__name__)

CALL_EFFORT = 2 * 10**12
"""The most that one call may cost, unless the model is too large for that. Bonds grow with it."""
_LEAST_BLOB_LIMIT = 2 << 30
_LARGEST_MESSAGE = MAX_CALL_BYTES - (1 << 20)
_REMEMBERED_CALLS = 100_000


@dataclass(frozen=True)
class FalseCalls:
    """What an audit found of one miner's replies."""

    stage: int
    replica: int
    miner: str
    reason: str
    calls: tuple[str, ...]
    """These are labels such as "forward 12", "step 3" and "request 5", each counted from 1."""

    def __str__(self) -> str:
        shown = self.calls if len(self.calls) <= 6 else (*self.calls[:3], "...", *self.calls[-2:])
        return (
            f"Miner {self.miner} on stage {self.stage} gave replies that cannot be trusted "
            f"({self.reason}) to: {', '.join(shown)}."
        )


class FalseWorkError(TensorbidError):
    """Results that were returned earlier are false. The stage has been replaced."""

    def __init__(self, found: Sequence[FalseCalls]) -> None:
        fix = "Discard those results, and load a checkpoint from before them if you were training."
        super().__init__(" ".join([*map(str, found), fix]))
        self.found = tuple(found)


@dataclass(frozen=True)
class ModelSplit:
    runs: Sequence[Run]
    """The tensors that each stage is to hold."""
    replicas: int
    worker_memory: int
    call_effort: int
    """The effort of the largest pass that is foreseen."""
    state_units: int
    """The most work that a stage's caches, or its passes that await a backward pass, can feed."""
    writes_buffers: bool = False
    working_memory: int = 0
    """The memory that each stage needs beside that of its tensors."""
    language: Language | None = None


class StageClient:
    """Each shard is one replica of one stage. Any thread may use the client."""

    def __init__(
        self,
        market: Marketplace,
        source: ModelSource,
        split: ModelSplit,
        read: Callable[[str], Array],
        training: bool,
    ) -> None:
        """Escrow the budget and hire the miners. `read` returns a tensor's initial value."""
        self.store, self.replicas = market.store, split.replicas
        self.holdings = [self._write(run, source, split.language, read) for run in split.runs]
        self.stages = len(self.holdings)
        self.places = {
            name: (stage, index)
            for stage, holding in enumerate(self.holdings)
            for name, index in holding.indices().items()
        }
        self.numbers = itertools.count()
        """This counter numbers the tickets of forward passes, and the caches."""
        self.has_fixed_buffers = not (training or split.writes_buffers)
        """Whether no tensor can change, so that no state lasts and a sample of replays will do."""
        plan = self._plan(source.name, split, training)
        self.call_units = plan.call_units
        self._lock = threading.RLock()
        self._labels = [deque[str](maxlen=_REMEMBERED_CALLS) for _ in plan.stages]
        self._answered = [0] * len(plan.stages)
        self._false_calls: list[FalseCalls] = []
        self._told = 0
        self.pipeline = market.open(plan)

    def shard(self, stage: int, replica: int) -> int:
        return replica * self.stages + stage

    def send(
        self,
        shard: int,
        action: Action,
        label: str,
        arrays: Arrays | None = None,
        effort: int | None = None,
        reply_bytes: int = 0,
    ) -> Future[bytes]:
        """Send a call without waiting. Give `effort` if the call runs the model."""
        stage = shard % self.stages
        data = write_frame(StageCall(stage=stage, action=action), arrays or {})
        if effort is None:
            effort = upkeep_effort(action, self.holdings[stage].specs)
        units = units_of(effort, len(data))
        excess = max(units / self.call_units, max(len(data), reply_bytes) / _LARGEST_MESSAGE)
        if excess > 1:
            raise InputError(
                f"One call would be {excess:.1f} times the most that this job's miners take. "
                "Raise micro_batches, or use smaller batches."
            )
        with self._lock:
            future = self.pipeline.call(shard, data, units)
            future.add_done_callback(partial(self._note, shard, label))
        return future

    def receive(
        self,
        shard: int,
        future: Future[bytes],
        allowed: Sequence[TensorSpec] = (),
        *,
        whole: bool = True,
    ) -> tuple[Reply, Arrays]:
        """Wait for a reply that holds the `allowed` arrays, or some of them if not `whole`."""
        stage = shard % self.stages
        try:
            data = future.result()
        except TaskError as error:
            raise InputError(
                f"Stage {stage} could not answer: {error}. Check the inputs."
            ) from None
        try:
            reply, arrays = read_frame(Reply, data)
        except TaskError as error:
            raise PeerError(f"The miner of stage {stage} sent a false reply: {error}.") from None
        if not (set(reply.arrays) == set(allowed) if whole else set(reply.arrays) <= set(allowed)):
            raise PeerError(f"The miner of stage {stage} sent other arrays than it was asked for.")
        return reply, arrays

    def ask(self, actions: Iterable[tuple[int, Action, Arrays]], label: str) -> None:
        """Send calls that have no results, and wait for them all."""
        sent = [
            (shard, self.send(shard, action, label, arrays)) for shard, action, arrays in actions
        ]
        for shard, future in sent:
            self.receive(shard, future)

    def false_calls(self) -> list[FalseCalls]:
        with self._lock:
            for work in self.pipeline.false_work[len(self._false_calls) :]:
                self._false_calls.append(self._describe(work))
                log.warning("%s", self._false_calls[-1])
            return list(self._false_calls)

    def raise_new_false_calls(self) -> None:
        """Raise once for each finding that may have reached the weights or a call's results."""
        with self._lock:
            found = zip(self.false_calls(), self.pipeline.false_work, strict=False)
            untold = list(found)[self._told :]
            self._told += len(untold)
        new = [
            each
            for each, work in untold
            if work.is_certain and not all(call.startswith("request") for call in each.calls)
        ]
        if new:
            raise FalseWorkError(new)

    def _note(self, shard: int, label: str, future: Future[bytes]) -> None:
        if future.exception() is None:
            with self._lock:
                self._labels[shard].append(label)
                self._answered[shard] += 1

    def _describe(self, work: FalseWork) -> FalseCalls:
        labels = self._labels[work.shard]
        first = self._answered[work.shard] - len(labels)
        known = (label for number, label in enumerate(labels, first) if number in work.calls)
        calls = ("earlier calls",) * (work.calls.start < first) + tuple(dict.fromkeys(known))
        replica, stage = divmod(work.shard, self.stages)
        return FalseCalls(stage, replica, work.miner, work.reason, calls)

    def _write(
        self, run: Run, source: ModelSource, language: Language | None, read: Callable[[str], Array]
    ) -> Holding:
        specs = [widened_spec(source.specs[name]) for group in run for name in group.names]
        parameters = tuple(spec for spec in specs if spec.name not in source.buffers)
        buffers = tuple(spec for spec in specs if spec.name in source.buffers)
        arrays = (widened(read(spec.name)) for spec in parameters + buffers)
        blobs = write_weights(arrays, sum(spec.bytes for spec in specs), self.store.write)
        return Holding(parameters=parameters, buffers=buffers, blobs=blobs, language=language)

    def _plan(self, name: str, split: ModelSplit, training: bool) -> PipelinePlan:
        write, probe = self.store.write, Probe.of(split.language is not None, self.store.write)
        holdings = (*self.holdings, probe.holding)
        work = StageWork(training=training, fixed_buffers=self.has_fixed_buffers, stages=holdings)
        memories = [split.working_memory + sum(group.memory for group in run) for run in split.runs]
        stages = tuple(
            Stage(memory, write(first_state(stage)), self.holdings[stage].blobs)
            for stage, memory in enumerate(memories)
        )
        step = max(
            sum(CALL + PARAMETER * spec.size for spec in holding.parameters)
            for holding in self.holdings
        )
        return PipelinePlan(
            name=name,
            work=write(work.encode()),
            stages=stages * self.replicas,
            probe_stage=Stage(0, write(first_state(self.stages)), probe.holding.blobs),
            probe_calls=tuple(ShardCall(*call) for call in probe.calls(work)),
            effort=UNIT,
            call_units=units_of(max(CALL_EFFORT, split.call_effort, 2 * step * training), 0),
            max_blob_bytes=min(MAX_BLOB_BYTES, _LEAST_BLOB_LIMIT + max(memories)),
            state_units=split.state_units if self.has_fixed_buffers else None,
            replays_cheaply=split.language is not None,
            worker_memory=split.worker_memory,
        )
