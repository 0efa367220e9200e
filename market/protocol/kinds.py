"""All that differs between the kinds of task, in one record for each. It loads no runner."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

TRAINING = "training"
STAGE = "stage"
WASM = "wasm"
CONTAINER = "container"
REGISTRY = "registry"
"""A container job needs this of a node if it names its image."""

_WASM_RULES = 1
"""This goes up with any change to what a module sees, or to what its calls and frames cost."""


@dataclass(frozen=True)
class TaskKind:
    runner: str = ""
    """The class that computes such tasks in a worker: a `Runner`, or a `LiveRunner`."""
    scheduler: str = ""
    """The class that hands out a job's tasks. With none, they come from the poster's program."""
    unit: str = "unit"
    """What a person calls the thing that a price is for."""
    is_live: bool = False
    """Whether a task is made of calls, each of which the miner answers at once."""
    is_batch: bool = False
    """Whether a task runs a program on each input, in an arithmetic class named after the kind."""
    repeats_itself: bool = True
    """Whether an honest replay gives the same bits. If not, a miner is never slashed."""
    awaits_first_audit: bool = True
    """Whether the poster uses a lease's first result only once it has passed its replay."""
    poster_computes: bool = False
    """Whether the poster needs a worker of its own from the start."""


_BATCH_SCHEDULER = "node.poster.batch.run:BatchRun"
KINDS = {
    TRAINING: TaskKind(
        "market.compute.training.trainer:Trainer",
        "node.poster.training.run:TrainingRun",
        unit="step",
        awaits_first_audit=False,
        poster_computes=True,
    ),
    STAGE: TaskKind("market.compute.stages.runner:StageRunner", is_live=True),
    # A module's false outputs are cheap to discard and cost a bond, so its miner is not held up.
    WASM: TaskKind(
        "market.compute.batch.runners:WasmRunner",
        _BATCH_SCHEDULER,
        unit="run",
        is_batch=True,
        awaits_first_audit=False,
    ),
    CONTAINER: TaskKind(
        "market.compute.batch.runners:ContainerRunner",
        _BATCH_SCHEDULER,
        unit="run",
        is_batch=True,
        repeats_itself=False,
    ),
}
UNKNOWN = TaskKind()
"""A stranger's job may name any kind. No node advertises an unknown one, so none takes the job."""


@cache
def program_class(kind: str) -> str:
    """Return a batch kind's arithmetic class. Releases of wasmtime count fuel differently."""
    return f"wasm {_WASM_RULES}, wasmtime {version('wasmtime')}" if kind == WASM else CONTAINER
