"""Exit with advice unless Tensorbid runs on this Python. `pyproject.toml` has the same range."""

import sys

if not (3, 11) <= sys.version_info[:2] <= (3, 13):
    sys.exit(
        "Tensorbid needs Python 3.11, 3.12 or 3.13. Install one, for instance with "
        "`uv python install 3.13`, and name it: make PYTHON=python3.13"
    )
