"""The caller's side of a job whose tasks are runs of live calls."""
