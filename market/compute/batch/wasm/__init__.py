"""Run WebAssembly so that every machine gets the same outcome, or none."""
