"""Workers build some programs themselves, and releases of one class must build them alike.

If a digest here changes, honest miners and verifiers of two releases would disagree. Raise `EXACT`.
"""

from pathlib import Path
from typing import get_args

import numpy as np

from market.compute.program.conformance import digest
from market.compute.program.devices import open_machine
from market.compute.stages.language.programs import LayerRecipe, build
from market.compute.stages.language_options import Block, Dropout, Language, Module, Rotation
from market.compute.training.descent import Descent
from market.compute.training.optimizers import State, apply_gradient, learning_rate
from market.protocol.arithmetic import EXACT
from market.settings.jobfile import ScheduleName
from tests.compute.training.optimizer_cases import OPTIMIZERS, small_training
from tests.gpu.models import noise

DIGESTS = {
    "exact 4": {
        "optimisers": "d057d9377053be6db73d0aef65a4f4ec",
        "decoder": "09846cf074a75f83104c9e0762986763",
    }
}
STEPS = 30
NORMS = ("before_attention", "before_mlp", "before_head")
MATRICES = ("tokens", "head", "query_key_value", "output", "down")


def optimisers_digest():
    machine, found, schedules = open_machine(), {}, get_args(ScheduleName)
    for number, (name, keys) in enumerate(OPTIMIZERS.items()):
        training = small_training(STEPS, schedule=schedules[number % len(schedules)], **keys)
        size, state = training.layout.parameters, State.fresh(training, machine)
        descent = Descent(machine, training.optimizer, training.layout.shapes)
        found[name] = weights = machine.put(noise((size,), 0))
        for step in range(STEPS):
            gradient = noise((size,), step) / (1 + 3 * step)
            apply_gradient(descent, learning_rate(training, step), weights, gradient, 1, state)
        found[f"{name}'s state"] = np.frombuffer(state.encode(), np.uint8)
    return digest(found)


def decoders():
    sizes = {"vocabulary": 50, "positions": 16, "width": 12, "inner_width": 20, "head_width": 6}
    for activation, norm, others, options in (
        ("silu", "rms", ("gate", "up"), {"rotations": (Rotation(frequencies=(1, 0.1)),)}),
        ("gelu_tanh", "offset_rms", ("gate_up", "query_norm"), {"score_cap": 2, "logit_cap": 3}),
        ("gelu", "layer", ("up", "positions"), {"is_transposed": True, "is_parallel": True}),
    ):
        yield Language(
            **sizes | options,
            heads=2,
            cached_heads=1,
            blocks=(Block(scale=1),),
            prefix="blocks",
            modules=[Module(role=role, name=role) for role in (*NORMS, *MATRICES, *others)],
            activation=activation,
            norm=norm,
            eps=1e-5,
            dropout=Dropout(embedding=0.1, weights=0.1, attention=0.1, mlp=0.1),
        )


def decoder_digest():
    found = {}
    for language in decoders():
        learning = frozenset({"hidden", *language.shapes("block"), *language.shapes("head")})
        for part in ("tokens", "block", "head", *["angles"] * len(language.rotations)):
            options = {"scored": 5, "results": ("logits", "loss"), "learning": learning}
            both = build(language, LayerRecipe(part, 2, 5, is_training=True, **options))
            arrays = {}
            for program in (both.forward, *[both.backward()] * bool(both.differentiable)):
                for name, node in program.inputs.items():
                    values = noise(node.numbers, len(name))
                    is_float = node.type == "float32"
                    arrays.setdefault(name, values if is_float else np.asarray(values + 3, int))
                arrays |= open_machine().load(program)(arrays)
            kept = {name: each for name, each in arrays.items() if not name.startswith("saved")}
            found |= {f"{language.norm} {part} {name}": each for name, each in kept.items()}
    assert all(np.isfinite(each).all() for each in found.values())
    return digest(found)


def test_the_optimisers_and_schedules_give_the_bits_of_this_class():
    assert optimisers_digest() == DIGESTS[EXACT]["optimisers"]


def test_the_decoder_gives_the_bits_of_this_class():
    assert decoder_digest() == DIGESTS[EXACT]["decoder"]


def test_options_that_are_equal_have_equal_bits():
    assert Block.decode(b'{"scale": -0.0}').encode() == Block(scale=0).encode()


def test_the_manual_names_this_class():
    assert f"`{EXACT}`" in (Path(__file__).parents[2] / "docs/workers.md").read_text()
