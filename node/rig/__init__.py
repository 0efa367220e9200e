"""This package runs data-parallel training on one owner's machines, with torch.distributed."""
