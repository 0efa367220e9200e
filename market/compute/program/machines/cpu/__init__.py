"""Run programs on a processor, with a fixed set of kernels that are compiled at install."""
