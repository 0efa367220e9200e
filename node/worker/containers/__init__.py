"""Runs container jobs through the command line of podman or Docker, on nodes that opt in."""
