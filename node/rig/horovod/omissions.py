"""These parts of Horovod are left out. Each comes with advice on what to use in its place."""

_ALL_RANKS = "Every call involves all ranks; for a subset, use torch.distributed.new_group."
_HOSTS = "torchrun sets GROUP_RANK, GROUP_WORLD_SIZE and LOCAL_WORLD_SIZE."
_SCATTER = "Use hvd.allreduce and keep this rank's rows."
_GATHER = "Call hvd.allgather_async on each tensor."

ADVICE = {
    "Adasum": "Use hvd.Average.",
    "join": "Give every rank the same number of steps, and end with hvd.barrier().",
    "elastic": "Save checkpoints, and start the rig again after a failure.",
    "run": "Start the script with `tensorbid rig`.",
    "sparse_allreduce_async": "Reduce tensor.to_dense().",
    **dict.fromkeys(("ProcessSet", "add_process_set", "remove_process_set"), _ALL_RANKS),
    **dict.fromkeys(("start_timeline", "stop_timeline"), "Use torch.profiler."),
    **dict.fromkeys(("cross_rank", "cross_size", "is_homogeneous"), _HOSTS),
    **dict.fromkeys(("reducescatter", "reducescatter_async"), _SCATTER),
    **dict.fromkeys(("grouped_reducescatter", "grouped_reducescatter_async"), _SCATTER),
    **dict.fromkeys(("grouped_allgather", "grouped_allgather_async"), _GATHER),
}

global_process_set = object()


class LeftOutError(NotImplementedError, AttributeError):
    """This is also an AttributeError, so that `hasattr(hvd, "join")` is simply false."""


def left_out(name: str, advice: str | None = None) -> LeftOutError:
    return LeftOutError(f"tensorbid.hvd leaves out Horovod's {name}. {advice or ADVICE[name]}")


def check_process_set(process_set: object) -> None:
    if process_set is not global_process_set:
        raise left_out("ProcessSet")
