import json

import numpy as np

from market.compute.program.devices import open_machine
from market.compute.training.descent import Descent
from market.compute.training.learning import Optimizer


def test_optimisers_that_are_equal_give_one_result_since_caches_cannot_tell_them_apart():
    def mean_after_step(beta):
        fields = {"name": "adam", "lr": 1, "weight_decay": 0, "clip": 0, "betas": [beta, beta]}
        descent = Descent(open_machine(), Optimizer.decode(json.dumps(fields).encode()), ((1,),))
        weights, mean, square = np.ones((3, 1), np.float32)
        descent.take(weights, np.array([-0.0]), {"mean": mean, "square": square}, 1, 1)
        return mean.tobytes()

    assert mean_after_step(-0.0) == mean_after_step(0.0)
