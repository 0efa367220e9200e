"""What a process needs of its machine: a home folder, disk space, children and waiting."""
