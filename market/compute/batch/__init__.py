"""Batch work: a WebAssembly module or a container, run once on each of many inputs."""
