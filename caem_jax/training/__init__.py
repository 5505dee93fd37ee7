"""The training step, its loop, and the runs that it writes."""
