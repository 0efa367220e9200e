"""An output folder's predictor is its model's forward pass as a checked program, not as code."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from market.base.record import Record
from market.compute.program.encoding import decode_program, encode_program
from market.compute.program.primitives import Program, ProgramError
from market.compute.program.tensors import Arrays, pack, unpack

PREDICTOR_FILE = "predictor.program"
OUTPUT = ".output"
LossName = Literal["cross_entropy", "mse", "bce", "custom"]

_KIND, _HEADER, _PROGRAM = "predictor", ".header", ".program"


class PredictorHeader(Record):
    loss: LossName
    """The model was trained with this loss, which says what its outputs mean."""
    keys: dict[str, str]
    """This maps each tensor that the program takes from the model's file to its key there."""


@dataclass(frozen=True)
class Predictor:
    header: PredictorHeader
    program: Program
    constants: Arrays
    """The program also reads these tensors, which the model's file lacks."""

    def encode(self) -> bytes:
        texts = {_HEADER: self.header.encode(), _PROGRAM: encode_program(self.program)}
        arrays = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        return pack(_KIND, self.constants | arrays)

    @classmethod
    def decode(cls, blob: bytes) -> Self:
        """Check a stranger's file. This raises `TaskError`, `PeerError` or `ProgramError`."""
        arrays = unpack(_KIND, blob, None)
        header, encoded = (arrays.pop(name, np.zeros(0)).tobytes() for name in (_HEADER, _PROGRAM))
        program = decode_program(encoded)
        if program.outputs.keys() != {OUTPUT} or not program.outputs[OUTPUT].shape:
            raise ProgramError("the program gives no batch of outputs")
        if not program.outputs[OUTPUT].size:
            raise ProgramError("the program's output is empty")
        return cls(PredictorHeader.decode(header), program, arrays)
