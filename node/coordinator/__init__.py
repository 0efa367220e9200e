"""A verifier that opts in runs the jobs that posters hand off to it."""
