"""A PyTorch module whose layers live on hired miners."""

from node.poster.stages.interface import BudgetSpentError
from node.poster.stages.model.client import FalseCalls, FalseWorkError
from tensorbid.distributed.model import DistributedModel
from tensorbid.distributed.optimizer import DistributedOptimizer

__all__ = [
    "BudgetSpentError",
    "DistributedModel",
    "DistributedOptimizer",
    "FalseCalls",
    "FalseWorkError",
]
