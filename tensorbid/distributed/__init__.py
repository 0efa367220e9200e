"""A PyTorch module whose layers live on hired miners."""

from node.pipeline.interface import BudgetSpentError
from tensorbid.distributed.fleet import FalseCalls, FalseWorkError
from tensorbid.distributed.model import DistributedModel
from tensorbid.distributed.optimizer import DistributedOptimizer

__all__ = [
    "BudgetSpentError",
    "DistributedModel",
    "DistributedOptimizer",
    "FalseCalls",
    "FalseWorkError",
]
