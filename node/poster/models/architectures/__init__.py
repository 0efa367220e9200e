"""The built-in models are plain PyTorch. Their source is copied into a job's output folder."""
