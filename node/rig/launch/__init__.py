"""`tensorbid rig`: starts torchrun on each host, and finds the failure that came first."""
