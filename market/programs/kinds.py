"""What the market's rules need to know of the two kinds of batch work. It loads no runner."""

from functools import cache
from importlib.metadata import version

WASM = "wasm"
CONTAINER = "container"
PROGRAM_KINDS = (WASM, CONTAINER)
REGISTRY = "registry"
"""What a job needs if it names its image."""

_WASM_RULES = 1
"""Goes up with any change to what a module sees, or to what its calls and frames cost."""


@cache
def program_class(kind: str) -> str:
    """The arithmetic class of such a job. No hardware is in it, but releases count fuel apart."""
    return f"wasm {_WASM_RULES}, wasmtime {version('wasmtime')}" if kind == WASM else CONTAINER
