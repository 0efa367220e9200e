"""A process's memory. `getrusage` would report the parent's peak where that is higher."""

from pathlib import Path


def memory(field: str, process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
