"""This package implements `tensorbid.hvd`, which is Horovod's PyTorch API."""
