"""This package holds what a worker runs. None of the poster's own code is here."""
