"""The limits on what `job.toml` may ask for, which a worker also enforces on strangers."""

import re
from typing import Annotated

from pydantic import Field

MAX_STEPS = 10_000_000
MAX_OUTPUT_BYTES = 1 << 30
MAX_WASM_MEMORY = 4 << 30
MAX_FUEL = 10**14
MAX_SECONDS = 6 * 3600
MAX_PROCESSES = 1024
LEAST_CONTAINER_MEMORY = 16 << 20

_PART = r"[a-z0-9]+([._-]{1,2}[a-z0-9]+)*"
_REGISTRY = r"(localhost|[a-z0-9][a-z0-9-]*(\.[a-z0-9][a-z0-9-]*)+)(:[0-9]{1,5})?"
REPOSITORY = rf"{_REGISTRY}(/{_PART})*"
IMAGE_NAME = rf"^{_REGISTRY}(/{_PART})+@sha256:[0-9a-f]{{64}}$"
"""An image's name has its registry, so no search list or transport prefix can redirect it."""

Word = Annotated[str, Field(max_length=8192, pattern=r"^[^\x00]*$")]
Words = Annotated[tuple[Word, ...], Field(max_length=256)]


def is_image_name(text: str) -> bool:
    return len(text) <= 400 and re.fullmatch(IMAGE_NAME, text) is not None
