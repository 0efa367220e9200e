"""A `Model` is a module that is ready to train, with what is known about feeding and saving it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from blake3 import blake3
from torch import Tensor, nn

from market.base.errors import InputError
from market.base.record import Digest
from market.compute.program.tensors import Array
from market.compute.training.metrics import Labels
from market.protocol.published import PublishedFile
from market.settings.jobfile import TaskName
from node.poster.models.capture import bytes_of, to_array
from node.poster.records.model_folder import MODEL_FILE
from node.poster.usercode import UserFiles, user_errors

Loss = str | Callable[..., Tensor] | None
"""A loss is a name from the job file's list, or a function of the output and the labels. None
stands for the loss that the module itself returns when it is given `labels`."""
Metric = Callable[..., Tensor]
"""A metric is a function of a batch's output and labels. Its values are averaged."""


def whole_state(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"The model's state_dict() has {key!r}, not a tensor. Remove it.")
    return state


@dataclass(frozen=True)
class Model:
    module: nn.Module
    loss: Loss = "cross_entropy"
    floats: tuple[str, ...] = ()
    """An input `x` of one of these types becomes float32."""
    scaling: tuple[Array, Array] | None = None
    """This mean and standard deviation standardise `x`."""
    file: str = MODEL_FILE
    saved: Callable[[nn.Module], dict[str, Tensor]] = whole_state
    """This returns, by key, the module's own tensors that go into `file`."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """These files also go into the output folder."""
    origin: Mapping[str, object] = field(default_factory=dict)
    """This JSON says where the starting weights came from."""
    digest: Digest | None = None
    """If given, this digest of the starting weights leaves out the layers that are new."""
    published: Mapping[PublishedFile, Path] = field(default_factory=dict)
    """A hub has these files of the starting weights, and this machine has them at these paths."""
    default_lr: float | None = None
    labels: Labels | None = None
    """A task states what its labels are, where their shape does not show it."""
    task: TaskName | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    class_weights: Array | None = None


def call_factory(reference: str, files: UserFiles) -> nn.Module:
    """Return the module that the user's function builds. `reference` is like "model.py:build"."""
    factory = files.function(reference)
    with user_errors(f"Calling {reference}", "It must take no arguments and return the model."):
        module = factory()
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} returned {type(module).__name__}. Return an nn.Module.")
    return module


def digest_weights(state: Mapping[str, Tensor]) -> Digest:
    hasher = blake3(derive_key_context="tensorbid weights 1")
    for key in sorted(state):
        array = to_array(key, state[key])
        hasher.update(f"{key}{array.dtype}{array.shape}".encode()).update(bytes_of(array))
    return "0x" + hasher.hexdigest()
