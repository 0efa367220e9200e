def export() -> None:
    """Write a plain Hugging Face folder."""
    raise NotImplementedError
