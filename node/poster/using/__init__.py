"""Use a training job's output folder on this machine."""
