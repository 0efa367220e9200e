"""Compares a traced forward pass with its module, and refuses one that computes differently.

Tracing silently drops custom backward passes, and freezes counters and Python's random numbers.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from market.base.errors import InputError
from market.compute.program.interpreter import Program, seed_device, torch_errors
from node.poster.models.capture import Traced, without_shortcuts
from node.poster.models.fidelity import CPU, TOLERANCE
from node.poster.models.python_state import check_nothing_is_carried, take_snapshot
from node.poster.models.watching import Watcher
from node.poster.usercode import user_errors


def check_trace(flat: nn.Module, traced: Traced, examples: Mapping[str, Tensor]) -> None:
    """`flat` maps the `examples`, in order, to a list of tensors. Its buffers do not change."""
    leaves = [*flat.parameters(), *(each for each in examples.values() if each.requires_grad)]

    def copies() -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        seed_device(CPU, 0)
        buffers = {name: buffer.clone() for name, buffer in flat.named_buffers()}
        return buffers, {name: example.clone() for name, example in examples.items()}

    def run_eagerly() -> tuple[list[Tensor], dict[str, Tensor]]:
        buffers, inputs = copies()
        fix = "Check that it runs in plain PyTorch on these inputs."
        with user_errors("Running the model", fix), without_shortcuts():
            return torch.func.functional_call(flat, buffers, tuple(inputs.values())), buffers

    found = run_eagerly()
    with user_errors("The backward pass", "Check that the model trains in plain PyTorch."):
        eager = _measure(*found, leaves)
    (module,) = flat.children()
    first, watcher = take_snapshot(module), Watcher({})
    with watcher.watching():
        run_eagerly()
    if watcher.outside_value:
        raise InputError(
            f"The model reads {watcher.outside_value}. Its stages would keep one value for good. "
            "Pass it to forward in a tensor, or draw with torch and choose with torch.where."
        )
    check_nothing_is_carried(module, [first, take_snapshot(module)], run_eagerly)
    with torch_errors("running the traced model"):
        buffers, inputs = copies()
        outputs = Program(traced.part, CPU, as_traced=True).run(inputs, traced.tensors | buffers)
        shipped = _measure(outputs, buffers, leaves)
    if len(shipped) != len(eager) or any(
        (ours - theirs).norm() > TOLERANCE * theirs.norm()
        for ours, theirs in zip(shipped, eager, strict=True)
    ):
        raise InputError(
            "The exported model does not compute like the module. Remove any custom "
            "autograd.Function or backward hook, and change buffers only in place."
        )


def _measure(
    outputs: list[Tensor], buffers: Mapping[str, Tensor], leaves: list[Tensor]
) -> list[Tensor]:
    """Return the outputs, the buffers, and the gradient of a random mix of the outputs."""
    terms = [(each * torch.rand(each.shape)).sum() for each in outputs if each.requires_grad]
    gradients = torch.autograd.grad(terms, leaves, materialize_grads=True) if terms else ()
    whole = [torch.cat([each.flatten() for each in gradients])] if terms else []
    return [
        each.detach().float().nan_to_num(0, 0, 0) for each in (*outputs, *buffers.values(), *whole)
    ]
