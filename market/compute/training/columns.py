"""These are the names of the columns in a training job's rows."""

LABEL = "y"
IGNORED_LABEL = -100
"""PyTorch's losses skip a label of this value."""
INPUT = "x"
"""This names a model's only input. Several are `x0`, `x1` and so on, and a dict's are `x.KEY`."""
MASK = "mask"
"""This column goes with a padded text in `x`, and is false where that is padding."""
TOKENS = "tokens"
"""A language model's rows have only this column: the context, and then one more token."""
