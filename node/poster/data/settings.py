"""Passes a job's [data] settings to the readers, and checks that they fit what was read."""

from market.base.errors import InputError
from market.compute.training.columns import TOKENS
from market.settings.jobfile import LOSSES, JobFile
from node.poster.data.examples import Examples, Reading


def reading_of(job: JobFile) -> Reading:
    """Gather what a job says about how its files are read."""
    model = job.model
    by_loss = model.loss != "mse" if model.loss in LOSSES else None
    return Reading(
        categorical=model.labels == "classes" if model.labels else by_loss,
        chooses_task=model.loss is None,
        own_module=model.factory is not None,
        **job.data.model_dump(exclude={"path", "eval", "normalize"}),
    )


def refuse_unused(job: JobFile, source: Examples, held_out: Examples) -> None:
    """Refuse a setting that changes nothing, since its user expects another job than this one."""
    formats = {source.format, held_out.format}
    uses = {
        "encoding": ("text files", formats & {"CSV or TSV", "JSON", "plain text"}),
        "header": ("CSV, TSV and Excel files", formats & {"CSV or TSV", "Excel"}),
        "quotes": ("CSV and TSV files", "CSV or TSV" in formats),
        "sheet": ("Excel workbooks", "Excel" in formats),
        "date_order": ("a table of features", source.features),
        "context": ("a job on text", source.context),
        "image_size": ("a folder of images", "images" in formats),
    }
    for key, (purpose, is_used) in uses.items():
        if not is_used and getattr(job.data, key) is not None:
            raise InputError(f"[data] {key} is only for {purpose}. Remove it.")
    if job.data.normalize and job.model.huggingface:
        raise InputError("A Hugging Face model scales its own inputs. Remove [data] normalize.")


def check_windows(source: Examples, shards: int, *, holds_out: bool) -> None:
    """Refuse a language model's context that leaves a shard without an example."""
    if source.has(TOKENS) and source.context and source.count < shards + holds_out:
        shorter = source.count * source.context // (2 * shards)
        raise InputError(
            f"At {source.context:,} tokens each, the text makes too few examples ({source.count}) "
            f"for {shards} shards. Add more text"
            + (f", or set [data] context = {shorter} or less." if shorter > 1 else ".")
        )
