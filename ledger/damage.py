"""Sets aside a stored file that cannot be read."""

import time
from itertools import count
from pathlib import Path

from market.base.files import writing


def set_aside(path: Path, *endings: str) -> Path:
    """Rename a damaged file and its companions with these `endings`. Return the new path."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (path.with_name(f"{path.name}.damaged-{stamp}-{number}") for number in count(1))
    kept = next(name for name in names if not name.exists())
    with writing(kept):
        for ending in (*endings, ""):
            if (found := Path(f"{path}{ending}")).exists():
                found.rename(f"{kept}{ending}")
    return kept
