"""These are job keys for every optimiser, and as much of a job as an optimiser reads."""

from typing import get_args

from market.compute.program.tensors import TensorSpec
from market.compute.training.learning import Optimizer, Schedule
from market.compute.training.plan import Coding, Merge, Training, WeightLayout
from market.compute.training.rounds import Phase
from market.settings.jobfile import OptimizerName, TrainSection

OPTIMIZERS = {name: {"optimizer": name} for name in get_args(OptimizerName)} | {
    "plain sgd": {"optimizer": "sgd", "momentum": 0},
    "nesterov": {"optimizer": "sgd", "momentum": 0.8, "nesterov": True},
    "amsgrad": {"optimizer": "adam", "amsgrad": True, "betas": (0.8, 0.9), "eps": 1e-3},
    "short radam": {"optimizer": "radam", "betas": (0, 0.9)},
    "rmsprop with momentum": {"optimizer": "rmsprop", "momentum": 0.5, "eps": 1e-3},
    "fast adafactor": {"optimizer": "adafactor", "lr": 0.3, "eps": 1e-3},
}
SHAPES = [(37, 53), (53,), (), (3, 2, 5, 1)]


def small_training(steps, **keys):
    train = TrainSection(**{"weight_decay": 0.1, **keys})
    weights = [
        TensorSpec(name=f"weight{number}", dtype="float32", shape=shape)
        for number, shape in enumerate(SHAPES)
    ]
    optimizer = Optimizer.of(train)
    if optimizer.name == "muon":
        optimizer = optimizer.model_copy(update={"matrices": tuple(len(s) > 1 for s in SHAPES)})
    return Training.model_construct(
        layout=WeightLayout(weights=weights, buffers=()),
        chunks=((),),
        compression=Coding(density=1, rounds_state=False),
        merge=Merge(momentum=0),
        phases=(Phase(rounds=1, steps=steps),),
        optimizer=Optimizer.decode(optimizer.encode()),
        schedule=Schedule.decode(Schedule.of(train, steps).encode()),
    )
