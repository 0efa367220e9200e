"""From a job's file to a draft, for the commands that start from one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cli.output import note

if TYPE_CHECKING:
    from market.jobfile import JobFile
    from node.poster.draft import Draft

JobPath = Annotated[Path, typer.Argument(metavar="FILE", help="A job.toml, or its folder.")]


def load_job(file: Path) -> tuple[Path, "JobFile"]:
    from market.jobfile import JobFile
    from market.settings import load_settings

    path = file / "job.toml" if file.is_dir() else file
    return path.absolute(), load_settings(path, JobFile)


@contextmanager
def drafted(job: "JobFile") -> Iterator["Draft"]:
    from node.home import Home
    from node.poster.draft import draft_job

    note("Checking the job on this machine.")
    # The user's own code may print, and stdout is for the result alone.
    with redirect_stdout(sys.stderr), draft_job(Home.default(), job) as draft:
        yield draft
