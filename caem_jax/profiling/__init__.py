"""Measures training and search on this hardware, checks it, and compiles the step for hardware that is not here."""
