"""This package wraps the machine: the home folder, disk space, child processes and waiting."""
