"""`tensorbid rig` starts torchrun on each host, and reports the failure that came first."""
