"""Tensors that have a shape here and their values on a stage.

Any operation works on one: it runs on a fetched copy, and what it writes is sent back. Norms and
scalings of gradients run on the stages, so clipping moves no gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast, get_args

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from market.compute.stages.calls import Order, TensorRole
from node.poster.stages.model.remote_tensors import RemoteTensors

_ATEN = torch.ops.aten
_CPU = torch.device("cpu")


class RemoteTensor(Tensor):
    owner: RemoteTensors
    key: str
    role: TensorRole = "value"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, owner: RemoteTensors, key: str) -> Self:
        spec = owner.source.specs[key]
        dtype = getattr(torch, spec.dtype)
        tensor = Tensor._make_wrapper_subclass(cls, spec.shape, dtype=dtype, device=_CPU)
        tensor.owner, tensor.key = owner, key
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        first, *rest = args
        is_plain = isinstance(first, RemoteTensor) and not kwargs
        if is_plain and (result := first.shortcut(func, rest)) is not None:
            return result
        local, options = tree_map_only(RemoteTensor, RemoteTensor.local, (args, kwargs or {}))
        result = func(*local, **options)
        return first if result is local[0] else result

    def shortcut(self, func: Callable[..., Any], args: Sequence[Any]) -> Tensor | None:
        """Return the result of an operation that needs no local copy, or None for any other."""
        if func is _ATEN.copy_.default and not isinstance(args[0], RemoteTensor):
            self.owner.assign(self.role, self.key, args[0])
            return self
        return None

    def local(self) -> Tensor:
        return self.owner.copy(self.role, self.key)

    @property
    def data(self) -> Tensor:
        return self if self.role == "gradient" else self.local()

    @data.setter
    def data(self, tensor: Tensor) -> None:
        if tensor is not self:
            self.owner.assign(self.role, self.key, tensor)

    def numpy(self, *, force: bool = False) -> Any:
        return self.local().numpy()

    def tolist(self) -> Any:
        return self.local().tolist()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.local().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.local().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.key!r}, shape={tuple(self.shape)})"


class RemoteGradient(RemoteTensor):
    role = "gradient"

    def shortcut(self, func: Callable[..., Any], args: Sequence[Any]) -> Tensor | None:
        if func is _ATEN.linalg_vector_norm.default and len(args) <= 1:
            order = f"{args[0] if args else 2:g}"
            if order in get_args(Order):
                return self.owner.gradient_norm(self.key, cast(Order, order))
        elif func is _ATEN.zero_.default:
            return self._scaled(0)
        elif func is _ATEN.mul_.Tensor and _is_number(args[0]):
            return self._scaled(float(args[0]))
        elif func is _ATEN.div_.Tensor and _is_number(args[0]) and args[0] != 0:
            return self._scaled(1 / float(args[0]))
        return super().shortcut(func, args)

    def detach(self) -> Tensor:
        return self

    def _scaled(self, factor: float) -> Self:
        self.owner.scale_gradient(self.key, factor)
        return self


class RemoteParameter(RemoteTensor):
    _is_param = True
    """This flag makes it an instance of `nn.Parameter`."""

    def __init__(self, owner: RemoteTensors, key: str) -> None:
        self._gradient = RemoteGradient(owner, key)
        self.requires_grad_()
        self.register_post_accumulate_grad_hook(RemoteParameter._add_own_gradient)  # type: ignore[no-untyped-call]

    @property
    def grad(self) -> Tensor | None:
        return self._gradient if self.owner.has_gradient(self.key) else None

    @grad.setter
    def grad(self, tensor: Tensor | None) -> None:
        if tensor is None:
            self.owner.clear_gradient(self.key)
        elif tensor is not self._gradient:
            self.owner.assign("gradient", self.key, tensor)

    def __deepcopy__(self, memo: object) -> Tensor:
        return nn.Parameter(self.local().detach().clone(), self.requires_grad)

    def _add_own_gradient(self) -> None:
        """Add the gradient from a use on this machine, such as a penalty on the weights."""
        slot: Any = Tensor.grad
        own = slot.__get__(self)
        slot.__set__(self, None)
        self.grad = own if self.grad is None else self.grad.add_(own)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (type(value) is Tensor and value.ndim == 0)
