"""The settings that people write: `job.toml`, `network.toml` and their parts."""
