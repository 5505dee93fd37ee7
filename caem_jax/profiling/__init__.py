"""Measures and checks the training step on this hardware, or compiles it for other hardware."""
