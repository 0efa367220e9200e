"""These settings are the `[containers]` table of `node.toml`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from market.settings.limits import REPOSITORY
from market.settings.reading import Section


def _check_source(text: str) -> str:
    source = text.strip().lower().removeprefix("https://").rstrip("/")
    if len(source) > 300 or not re.fullmatch(REPOSITORY, source):
        raise ValueError(
            f'{text!r:.80} is not a registry or a path in one. Write it like "example.org/team"'
        )
    return source


class Containers(Section):
    engine: Literal["podman", "docker"]
    runtime: Annotated[str, Field(max_length=255, pattern=r"^[A-Za-z0-9_./-]+$")] | None = None
    """A runtime such as "runc" or gVisor's "runsc" replaces the engine's own choice."""
    registries: Annotated[
        tuple[Annotated[str, AfterValidator(_check_source)], ...], Field(max_length=64)
    ] = ()
    """A named image may come from these. With none, only jobs that send their image are run."""

    def allows(self, image: str) -> bool:
        repository = image.partition("@")[0]
        return any(f"{repository}/".startswith(f"{source}/") for source in self.registries)
