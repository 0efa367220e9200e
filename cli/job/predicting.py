def predict() -> None:
    """Run an output folder's model on new data."""
    raise NotImplementedError
