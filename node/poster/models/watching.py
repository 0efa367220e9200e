"""Watch one step of a module in plain PyTorch for things that a trace would freeze or drop."""

import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from market.base.text import printable

_FRAMEWORK = sys.stdlib_module_names | {"market", "node", "numpy", "tensorbid", "torch"}
_CALLER = "node.poster.models.fidelity"
_CLOCKS = ("monotonic", "perf_counter", "process_time", "time", "time_ns")


def is_framework(module_name: object) -> bool:
    """Whether a module is part of Python, NumPy, torch or Tensorbid, and so of no model."""
    return str(module_name).partition(".")[0] in _FRAMEWORK


def model_line(frame: FrameType | None) -> str:
    """Return " at FILE, line N" for the model's innermost frame, or nothing if it has none."""
    while frame and (module_name := frame.f_globals.get("__name__")) != _CALLER:
        if not is_framework(module_name):
            return f" at {printable(frame.f_code.co_filename)}, line {frame.f_lineno}"
        frame = frame.f_back
    return ""


class Watcher(TorchFunctionMode):
    """A watcher keeps the first finding of each kind, as words that fit into an error message."""

    def __init__(self, originals: Mapping[int, str]) -> None:
        """`originals` names, by `id`, the tensors that stand for a weight and do not follow it."""
        super().__init__()
        self.outside_value = ""
        """This describes a random number or a time that did not come from torch."""
        self.original_tensor = ""
        self.backward_code = ""
        """This says where the model's own code ran during the backward pass."""
        self.is_in_backward = False
        self._originals = originals
        self._numpy_state = b""
        self._line = ""

    @contextmanager
    def watching(self) -> Iterator[None]:
        tracer, profiler = sys.gettrace(), sys.getprofile()
        self._numpy_state = _numpy_state()
        sys.settrace(self._trace)
        sys.setprofile(self._profile)
        try:
            with self:
                yield
        finally:
            # cProfile's profiler is written in C, and only it can put itself back.
            sys.setprofile(profiler if callable(profiler) else None)
            getattr(profiler, "enable", lambda: None)()
            sys.settrace(tracer)

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        # Reading a tensor's shape or device is no use of its values, but reading its `.T` is.
        is_used = getattr(function, "__name__", "") != "__get__" or isinstance(result, Tensor)
        if is_used and not self.original_tensor:
            for leaf in tree_leaves((args, kwargs)):
                if id(leaf) in self._originals:
                    name = self._originals[id(leaf)]
                    self.original_tensor = f"{name!r}{model_line(sys._getframe())}"
        return result

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        """Check NumPy's random state after every line, since a profiler cannot see its calls."""
        if is_framework(frame.f_globals.get("__name__")):
            return None
        if self._numpy_state != _numpy_state():
            self.outside_value = self.outside_value or f"NumPy's random numbers{self._line}"
        self._line = model_line(frame.f_back if event == "return" else frame)
        if self.is_in_backward:
            self.backward_code = self.backward_code or self._line
        return self._trace

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self.outside_value:
            return
        owner = getattr(function, "__self__", None)
        if isinstance(owner, random.Random):
            self.outside_value = f"Python's random numbers{model_line(frame)}"
        elif function is os.urandom:
            self.outside_value = f"the system's random numbers{model_line(frame)}"
        elif owner is time and function.__name__ in _CLOCKS and is_own_code(frame.f_globals):
            self.outside_value = f"the clock{model_line(frame)}"


def is_own_code(namespace: Mapping[str, object]) -> bool:
    """Whether a module's globals are those of the user's own file, and not of a library."""
    is_installed = "-packages" in str(namespace.get("__file__"))
    return not is_installed and not is_framework(namespace.get("__name__"))


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))
