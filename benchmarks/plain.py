"""A job's model, first weights and batches in eager PyTorch, for the methods beside ours."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from market.base.blobs import ReadBlob, digest_of
from market.base.record import Digest
from market.compute.program.tensors import Arrays, unpack
from market.compute.training.batches import Chunk, count_rows, cut, joined, with_rows
from market.compute.training.learning import Optimizer, Schedule
from market.compute.training.plan import shard_stream
from market.settings.jobfile import JobFile, TrainSection
from market.settings.reading import load_settings
from node.poster.models import open_job
from node.poster.models.objective import Objective

WORKLOADS = Path(__file__).with_name("workloads")
SCORED_ROWS = 50
TUNED_TORCH = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
"""With these variables, torch has one thread and keeps a step's memory for the next."""


def load_job(name: str, **train: object) -> JobFile:
    """`name` is a workload's, or the path of a job file."""
    path = WORKLOADS / name / "job.toml"
    job = load_settings(path if path.exists() else Path(name), JobFile)
    settings = TrainSection.model_validate(job.train.model_dump(exclude_unset=True) | train)
    return job.model_copy(update={"train": settings})


class Blobs(dict[Digest, bytes]):
    def write(self, blob: bytes) -> Digest:
        self[digest := digest_of(blob)] = blob
        return digest


def _channels_last(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """As miners do, so that every method's steps are as fast as theirs."""
    return inputs[0].to(memory_format=torch.channels_last)


class Plain:
    def __init__(self, job: JobFile, steps: int | None = None) -> None:
        """With `steps` in place of the job's, it still holds out the same rows."""
        self._blobs = Blobs()
        with (
            tempfile.TemporaryDirectory() as scratch,
            open_job(job, self._blobs.write, Path(scratch)) as (model, self._dataset, self.train),
        ):
            self._held_out = joined(list(self._dataset.held_out.blocks()))
        self.objective = Objective(model, list(self._held_out))
        for layer in self.objective.modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_pre_hook(_channels_last)
        self.weights = [weight for weight in self.objective.parameters() if weight.requires_grad]
        self.steps = steps or self.train.count_steps(self._dataset.rows)
        self._settings = Optimizer.of(self.train, model.default_lr)
        self._schedule = Schedule.of(self.train, self.steps)

    def optimizer(self) -> torch.optim.Optimizer:
        assert self._settings.name == "adamw"
        return torch.optim.AdamW(self.weights, weight_decay=self._settings.weight_decay, fused=True)

    def chunks(self, shard: int) -> dict[Digest, bytes]:
        """A shard's chunks, in the order in which it first reads them."""
        train = self.train
        stream = shard_stream(train.seed, shard, self._dataset.shards[shard], train.batch_size)
        read = (
            each for step in range(self.steps) for each in stream.digests(range(step, step + 1))
        )
        return {digest: self._blobs[digest] for digest in read}

    def batches(self, shards: Sequence[int], read: ReadBlob | None = None) -> Iterator[Arrays]:
        """Each step's rows on these shards together: the very ones that their miners get."""

        @lru_cache(8 * len(shards))
        def load(chunk: Chunk) -> Arrays:
            specs = with_rows(self._dataset.source.columns, chunk.rows)
            arrays = unpack("chunk", (read or self._blobs.get)(chunk.digest), specs)
            return {spec.name: arrays[spec.name] for spec in specs}

        train, chunks = self.train, self._dataset.shards
        streams = [shard_stream(train.seed, n, chunks[n], train.batch_size) for n in shards]
        return map(joined, zip(*(s.batches(range(self.steps), load) for s in streams), strict=True))

    def step(self, module: nn.Module, optimizer: torch.optim.Optimizer, number: int, rows: Arrays):
        for group in optimizer.param_groups:
            group["lr"] = self._settings.lr * self._schedule.share(number, self.steps)
        module.zero_grad()
        module(*map(torch.tensor, rows.values()))[0].backward()
        nn.utils.clip_grad_norm_(self.weights, self._settings.clip)
        optimizer.step()

    def vector(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.weights).detach()

    @torch.no_grad()
    def loss(self, vector: Tensor | None = None) -> float:
        if vector is not None:
            nn.utils.vector_to_parameters(vector, self.weights)
        self.objective.eval()
        total = sum(
            self.objective(*map(torch.tensor, rows.values()))[0].item() * count_rows(rows)
            for rows in cut(self._held_out, SCORED_ROWS)
        )
        return total / count_rows(self._held_out)
