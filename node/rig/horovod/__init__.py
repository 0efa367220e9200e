"""The implementation of `tensorbid.hvd`, which is Horovod's PyTorch API."""
