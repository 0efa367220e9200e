"""Names the files of a public model that a job's parties may fetch from a hub, not the poster."""

from typing import Annotated, Literal

from pydantic import Field

from market.base.record import Digest, Record

_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"


class PublishedFile(Record):
    """The patterns let a poster choose a path on the node's own hub, and nothing else."""

    repository: Annotated[str, Field(pattern=rf"^({_WORD}/)?{_WORD}$")]
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
    name: Annotated[str, Field(pattern=rf"^{_WORD}\.safetensors$")]

    @property
    def path(self) -> str:
        return f"{self.repository}/resolve/{self.commit}/{self.name}"


class Published(Record):
    """This is a blob, so that the gossiped spec does not tell strangers which model is tuned."""

    version: Literal[1] = 1
    files: Annotated[dict[Digest, PublishedFile], Field(max_length=64)]
