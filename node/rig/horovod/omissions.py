"""These parts of Horovod are left out. Each comes with advice on what to use in its place."""

_HOSTS = "torchrun sets GROUP_RANK, GROUP_WORLD_SIZE and LOCAL_WORLD_SIZE."

ADVICE = {
    "Adasum": "Use hvd.Average.",
    "elastic": "Save checkpoints, and start the rig again after a failure.",
    "run": "Start the script with `tensorbid rig`.",
    **dict.fromkeys(("start_timeline", "stop_timeline"), "Use torch.profiler."),
    **dict.fromkeys(("cross_rank", "cross_size", "is_homogeneous"), _HOSTS),
}


class LeftOutError(NotImplementedError, AttributeError):
    """This is also an AttributeError, so that `hasattr(hvd, "elastic")` is simply false."""


def left_out(name: str, advice: str | None = None) -> LeftOutError:
    return LeftOutError(f"tensorbid.hvd leaves out Horovod's {name}. {advice or ADVICE[name]}")
