"""Data-parallel training inside one owner's machines, on torch.distributed."""
