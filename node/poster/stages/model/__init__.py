"""The parts of a `DistributedModel` that run on its caller's machine."""
