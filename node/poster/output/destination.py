"""Check where a job's output may go, and send a paused job's output elsewhere."""

import os
from pathlib import Path

from market.base.errors import InputError
from market.base.record import Record
from node.poster.batch.output import validate_vacant
from node.poster.batch.plan import BatchPlan
from node.poster.records.folder import JobFolder


def validate_out(out: Path, plan: Record | None) -> None:
    """Raise `InputError` if the output cannot be written there, or would overwrite something."""
    if isinstance(plan, BatchPlan):
        validate_vacant(out, plan.names)
    elif any(out.glob("*model.safetensors")):
        raise InputError(f"{out} already holds a model. Choose another folder with --out.")
    existing = next(path for path in (out, *out.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {existing}. Choose another folder with --out.")


def redirect_output(folder: JobFolder, out: Path) -> None:
    """Have a paused job write all of its output to `out`. What it wrote before stays there."""
    record, out = folder.record(), out.absolute()
    if out.resolve() == Path(record.out).resolve():
        return
    if (state := folder.progress().state).is_over:
        raise InputError(
            f"The job is {state}, and any output is in {record.out}. Move that folder instead."
        )
    if folder.is_running():
        raise InputError(f"The job is running, and writes to {record.out}. Leave out --out.")
    validate_out(out, folder.plan(BatchPlan) if record.inputs else None)
    folder.write_record(record.model_copy(update={"out": str(out)}))
