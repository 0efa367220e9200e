"""Run an output folder's predictor, which needs neither torch nor the code of the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from market.base.errors import InputError, PeerError, TaskError
from market.compute.program.building.randomness import SEED
from market.compute.program.devices import machine_threads, open_machine
from market.compute.program.machines.interface import Fixed
from market.compute.program.primitives import ProgramError
from market.compute.program.tensors import Array, Arrays
from market.compute.training.batches import count_rows
from node.poster.data.examples import Tokenizer
from node.poster.records.model_folder import MODEL_FILE
from node.poster.records.predictor import OUTPUT, PREDICTOR_FILE, LossName, Predictor
from node.poster.using.predict_folder import damaged
from node.system.cores import count_cores

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class LoadedModel:
    run: Callable[[Arrays], Array]
    """This returns the outputs for up to `batch_size` examples."""
    batch_size: int
    loss: LossName | None = None
    """The model was trained with this loss, if the folder says."""
    tokenizer: Tokenizer | None = None
    resize: Callable[["Image"], Array] | None = None


def read_model_file(folder: Path) -> Arrays:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if not (path := folder / MODEL_FILE).is_file():
        raise InputError(f"{folder} has no {MODEL_FILE}. Copy the whole output folder.")
    try:
        return load_file(path)
    except (SafetensorError, TypeError, OSError) as error:
        raise damaged(path, error) from None


def read_predictor(folder: Path) -> Predictor:
    try:
        return Predictor.decode((folder / PREDICTOR_FILE).read_bytes())
    except (TaskError, PeerError, ProgramError, OSError) as error:
        raise damaged(folder / PREDICTOR_FILE, error) from None


@contextmanager
def open_program(folder: Path, predictor: Predictor) -> Iterator[LoadedModel]:
    weights, machine = read_model_file(folder), open_machine("cpu")
    size = predictor.program.outputs[OUTPUT].shape[0]
    stored = {name: weights[key] for name, key in predictor.header.keys.items() if key in weights}

    @contextmanager
    def blaming_folder() -> Iterator[None]:
        try:
            yield
        except ProgramError as error:
            raise damaged(folder, error) from None
        except MemoryError:
            raise InputError(f"This machine has too little memory to run {folder}.") from None

    def run(inputs: Arrays) -> Array:
        rows = count_rows(inputs)
        with blaming_folder():
            batch = {name: array[np.arange(size) % rows] for name, array in inputs.items()}
            return machine.get(loaded(batch | {SEED: np.array(0)})[OUTPUT])[:rows]

    with blaming_folder():
        loaded = machine.load(predictor.program, Fixed(predictor.constants | stored))
    with machine_threads(count_cores()):
        yield LoadedModel(run, size, predictor.header.loss)
