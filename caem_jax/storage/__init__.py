"""Checkpoints, run folders and model folders."""
