"""A rig mines as one worker, whose sandboxed ranks share each training step."""
