"""A long-lived worker process computes, so that a node stays responsive and never loads torch."""
