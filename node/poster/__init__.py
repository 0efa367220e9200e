"""A poster escrows a budget, hires miners, gathers their results and writes the output."""
