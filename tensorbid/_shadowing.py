"""Importing this stops with a reason if a user's file would stand in for one of our packages."""

from importlib.util import find_spec
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]

for _name in ("market", "ledger", "node"):
    _spec = find_spec(_name)
    if _spec and _spec.origin and Path(_spec.origin).resolve().parents[1:2] != (_ROOT,):
        raise ImportError(
            f"{_spec.origin} hides Tensorbid's own package `{_name}`. Rename or move it.",
            name=_name,
        )
