"""This module runs a container job on the poster's own machine, as a miner would."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from market.base.blobs import ReadBlob
from market.compute.batch.work import ContainerWork
from node.worker.containers.engine import Engine, EngineError
from node.worker.containers.runner import EngineRunner, Images
from node.worker.containers.settings import Containers


@contextmanager
def local_runner(work: ContainerWork, read_blob: ReadBlob) -> Iterator[EngineRunner]:
    """Yield a runner and clean up after it. Raise `EngineError` if no engine can run the job."""
    engine = _find_engine(work)
    try:
        yield EngineRunner(work.encode(), read_blob, Images(engine), psutil.virtual_memory().total)
    finally:
        engine.sweep()


def _find_engine(work: ContainerWork) -> Engine:
    registries = (work.image.partition("/")[0],) if work.image else ()
    reasons = []
    for name in ("podman", "docker"):
        settings = Containers.model_validate({"engine": name, "registries": registries})
        engine = Engine(settings, Path(tempfile.gettempdir()))
        try:
            if (machine := engine.check()) == work.machine:
                return engine
            reasons.append(f"{name} runs on {machine}, and the image is for {work.machine}")
        except EngineError as error:
            reasons.append(str(error))
    raise EngineError("; ".join(reasons))
