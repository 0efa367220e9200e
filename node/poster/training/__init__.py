"""The poster's side of a training job."""
