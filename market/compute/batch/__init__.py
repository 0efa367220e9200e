"""Batch work runs a WebAssembly module or a container once on each of many inputs."""
