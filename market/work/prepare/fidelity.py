"""Checks that a graph trains as its module does.

Tracing silently drops what it cannot see: a custom backward pass, a gradient hook, Python's own
random numbers. A job that would train some other model is refused.
"""

import torch
from torch import Tensor, nn

from market.errors import InputError
from market.work.interpreter import Program, seed_device, to_tensor, torch_errors
from market.work.plan import Layout
from market.work.prepare.capture import Captured, named_tensors
from market.work.tensors import Arrays
from market.work.trainer import gradient_pieces
from market.work.usercode import user_errors

TOLERANCE = 1e-3
CPU = torch.device("cpu")


def check_fidelity(objective: nn.Module, captured: Captured, layout: Layout, batch: Arrays) -> None:
    shipped = _shipped_step(captured, layout, batch)
    with user_errors("A training step", "Check that the model trains in plain PyTorch."):
        eager = _eager_step(objective, layout, batch)
    for name, expected in eager.items():
        if (shipped[name].float() - expected.float()).norm() > TOLERANCE * expected.float().norm():
            raise InputError(
                f"The exported model does not train like the module: {name} differs. Remove any "
                "custom autograd.Function, gradient hook, or use of Python's random numbers."
            )


def _shipped_step(captured: Captured, layout: Layout, batch: Arrays) -> dict[str, Tensor]:
    tensors = {name: to_tensor(array, CPU) for name, array in captured.arrays.items()}
    weights = [tensors[spec.name].requires_grad_() for spec in layout.weights]
    seed_device(CPU, 0)
    loss = Program(captured.graph, CPU, as_traced=True)(batch, tensors)[0]
    with torch_errors("the backward pass"):
        gradient = torch.cat(gradient_pieces(loss, weights))
    return {"the loss": loss.detach(), "the gradient": gradient} | tensors


def _eager_step(objective: nn.Module, layout: Layout, batch: Arrays) -> dict[str, Tensor]:
    """Runs on copies of the buffers, so the module is left as it was."""
    weights = [named_tensors(objective)[spec.name] for spec in layout.weights]
    buffers = {name: buffer.clone() for name, buffer in objective.named_buffers()}
    columns = tuple(map(torch.tensor, batch.values()))
    seed_device(CPU, 0)
    loss = torch.func.functional_call(objective, buffers, columns)[0]
    changed = {spec.name: buffers[spec.name] for spec in layout.buffers if spec.name in buffers}
    gradient = torch.cat(gradient_pieces(loss, weights))
    return {"the loss": loss.detach(), "the gradient": gradient} | changed
