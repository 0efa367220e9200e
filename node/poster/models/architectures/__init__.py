"""The built-in models, in plain PyTorch. Their source is copied into a job's output folder."""
