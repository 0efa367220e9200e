"""The poster's side of a batch job: one program, run on each of many inputs."""
