"""The poster's side of a hand-off: giving a job away, following it, and taking it back."""
