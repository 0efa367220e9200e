"""Trace a model's forward pass into a program, so that predicting needs none of the user's code."""

import logging
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.compute.program.primitives import ProgramError
from market.compute.training.columns import LABEL, TOKENS
from node.poster.models.capture import to_array, trace
from node.poster.models.compiling import LoweredStep, predicting_program
from node.poster.models.dataset import Dataset
from node.poster.models.measuring import logits
from node.poster.models.model import Model
from node.poster.models.objective import Objective
from node.poster.records.model_folder import MODEL_FILE
from node.poster.records.predictor import (
    OUTPUT,
    PREDICTOR_FILE,
    LossName,
    Predictor,
    PredictorHeader,
)

log = logging.getLogger(__name__)

MAX_CONSTANT_BYTES = 64 << 20


def predictor_files(
    objective: Objective, model: Model, dataset: Dataset, step: LoweredStep
) -> dict[str, bytes]:
    """Return the predictor, or nothing if the model has another loader or cannot have one."""
    if "huggingface" in model.origin or model.file != MODEL_FILE:
        return {}
    if dataset.source.has(TOKENS):
        return {}
    try:
        return {PREDICTOR_FILE: _predictor(objective, model, dataset, step).encode()}
    except (InputError, ProgramError) as error:
        log.debug("The output will have no predictor. %s", error)
        return {}


def scores_of(output: Any, rows: int) -> Tensor:
    """Return a model's logits, or else the first of its outputs that has a row for each example."""
    parts = [logits(output)]
    if isinstance(parts[0], Mapping):
        parts = [output["logits"]] if "logits" in output else list(output.values())
    elif isinstance(parts[0], tuple | list):
        parts = list(parts[0])
    for part in parts:
        if isinstance(part, Tensor) and part.shape[:1] == (rows,):
            return part
    raise InputError("The model gives no output for each example. Return its scores from forward.")


class _Forward(nn.Module):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, *columns: Tensor) -> tuple[Tensor, Tensor]:
        """A graph's first result must be one number. The program does not compute it."""
        scores = scores_of(self.objective.predict(*columns)[0], len(columns[0])).float()
        return scores.sum(), scores


def _predictor(
    objective: Objective, model: Model, dataset: Dataset, step: LoweredStep
) -> Predictor:
    batch = dataset.batch(step.graph.batch[0].shape[0])
    traced = trace(_Forward(objective).eval(), {n: torch.tensor(x) for n, x in batch.items()})
    program = predicting_program(traced.part, OUTPUT, is_wide=step.is_wide)
    read = {node.name for node in program.nodes if node.primitive == "input"}
    if LABEL in read:
        raise InputError("The model's output depends on the labels.")
    saved = {id(tensor): key for key, tensor in model.saved(model.module).items()}
    tensors = {name: tensor for name, tensor in traced.tensors.items() if name in read}
    keys = {name: saved[id(tensor)] for name, tensor in tensors.items() if id(tensor) in saved}
    constants = {name: tensor for name, tensor in tensors.items() if name not in keys}
    changing = step.learning | step.graph.written.keys()
    if any(name.removeprefix("objective.") in changing for name in constants):
        raise InputError("Training changes a tensor that the model's file lacks.")
    if sum(tensor.nbytes for tensor in constants.values()) > MAX_CONSTANT_BYTES:
        raise InputError("The model's file lacks too many of its tensors.")
    loss = cast(LossName, model.loss) if isinstance(model.loss, str) else "custom"
    arrays = {name: to_array(name, tensor) for name, tensor in constants.items()}
    return Predictor(PredictorHeader(loss=loss, keys=keys), program, arrays)
