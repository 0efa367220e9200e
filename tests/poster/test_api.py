"""Test the parts of the Python API that need no network."""

import subprocess
import sys
from decimal import Decimal

import pytest
import torch

import tensorbid
from tensorbid import Client, InputError
from tensorbid.options import KEYS, Options, settings_from


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, tensorbid; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "web3", "libp2p", "numpy", "pydantic"} & set(loaded)
    assert all(getattr(tensorbid, name) for name in tensorbid.__all__)


def test_running_or_verifying_a_job_does_not_load_torch():
    script = "import sys, node.coordinator.runner, node.poster.output.verify; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_every_key_of_a_job_is_a_typed_option():
    assert {*Options.__annotations__, "budget"} == KEYS.keys()
    tables = settings_from(1, {}).model_dump(exclude={"version"})
    del tables["train"]["beta"]  # Only a job in a file reads preference pairs.
    assert set(KEYS.values()) == {f"{table}.{key}" for table in tables for key in tables[table]}


def test_amounts_are_exact_and_an_optimiser_may_be_a_class():
    options = {"max_price": Decimal("1E-9"), "optimizer": torch.optim.SGD, "coverage": 1}
    job = settings_from(Decimal("1E+2"), options)
    assert (job.pay.budget, job.pay.max_price) == ("100", "0.000000001")
    assert (job.train.optimizer, job.audit.coverage) == ("sgd", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 1.5}, ': budget: put the amount in quotes, like "1.5"'),
        ({"budget": None}, "needs a budget"),
        ({"stpes": 3}, "Did you mean 'steps'"),
        ({"shards": 0}, ": shards is 0, but"),
        ({"miners": ["0x12"]}, ": miners: "),
        ({"optimizer": type("SGD", (torch.optim.SGD,), {})}, "one of torch.optim's own"),
        ({}, "no network file"),
    ],
)
def test_an_error_names_the_argument(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        Client(home=tmp_path).train(torch.nn.Linear(1, 1), [], **{"budget": "1", **arguments})
