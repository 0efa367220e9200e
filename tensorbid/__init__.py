"""Train a PyTorch model on strangers' machines and pay only for real work."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

from tensorbid import _shadowing  # noqa: F401 - it must run before our other packages load

# isort: split
from market.base.errors import InputError, TensorbidError

__version__ = version("tensorbid")
__all__ = [
    "BudgetSpentError",
    "Client",
    "Costs",
    "DistributedModel",
    "DistributedOptimizer",
    "Failure",
    "FalseWorkError",
    "InputError",
    "Job",
    "JobError",
    "Outputs",
    "Quote",
    "Result",
    "Status",
    "TensorbidError",
    "__version__",
]

_MODULES = {
    "client": ("Client", "Quote"),
    "distributed": (
        "BudgetSpentError",
        "DistributedModel",
        "DistributedOptimizer",
        "FalseWorkError",
    ),
    "job": ("Costs", "Failure", "Job", "JobError", "Outputs", "Result", "Status"),
}

if TYPE_CHECKING:
    from tensorbid.client import Client, Quote
    from tensorbid.distributed import (
        BudgetSpentError,
        DistributedModel,
        DistributedOptimizer,
        FalseWorkError,
    )
    from tensorbid.job import Costs, Failure, Job, JobError, Outputs, Result, Status
else:

    def __getattr__(name):
        """Load a name on first use, because web3, libp2p and torch take seconds to import."""
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"tensorbid.{module}"), name)
        raise AttributeError(f"module 'tensorbid' has no attribute {name!r}")

    def __dir__():
        return __all__
