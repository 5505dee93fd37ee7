"""The training step, its loop, evaluation and devices."""
