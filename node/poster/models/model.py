"""A module that is ready to train, with what its source knows about feeding and saving it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from blake3 import blake3
from torch import Tensor, nn

from market.base.errors import InputError
from market.base.record import Digest
from market.compute.program.tensors import Array
from node.poster.models.capture import to_array

Loss = str | Callable[..., Tensor] | None
"""A name from the job file's list; a function of the output and the labels; or None, for the loss
that the module itself returns when it is given `labels`."""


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
    """The types of `x` that become float32."""
    scaling: tuple[Array, Array] | None = None
    """The mean and deviation that standardise `x`."""
    file: str = "model.safetensors"
    saved: Callable[[nn.Module], dict[str, Tensor]] = whole_state
    """The module's own tensors that go into `file`, by key."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Further files for the output folder."""
    origin: Mapping[str, object] = field(default_factory=dict)
    """JSON that says where the starting weights came from."""
    digest: Digest | None = None
    """Of the starting weights, where that should leave out layers that are new."""
    default_lr: float | None = None


def digest_weights(state: Mapping[str, Tensor]) -> Digest:
    hasher = blake3(derive_key_context="tensorbid weights 1")
    for key in sorted(state):
        array = to_array(key, state[key])
        hasher.update(f"{key}{array.dtype}{array.shape}".encode()).update(array.tobytes())
    return "0x" + hasher.hexdigest()
